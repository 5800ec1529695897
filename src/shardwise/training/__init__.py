"""Training on a mesh: `parallelize` and the model that it returns."""

from shardwise.training.takeover import parallelize

__all__ = ["parallelize"]
