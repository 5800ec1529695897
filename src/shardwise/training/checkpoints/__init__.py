"""Checkpoints that are saved on one mesh and loaded on any other. docs/checkpoints.md specifies their format."""
