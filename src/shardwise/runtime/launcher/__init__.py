"""Starts the ranks of a job as processes."""
