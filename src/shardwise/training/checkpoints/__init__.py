"""Checkpoints that are saved on one mesh and loaded on any other. docs/checkpoints.md specifies their format."""

from shardwise.training.checkpoints.restoring import load
from shardwise.training.checkpoints.saving import save

__all__ = ["load", "save"]
