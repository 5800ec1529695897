"""Training on a mesh: `parallelize` and the model that it returns, checkpoints, and `check`."""

from shardwise.training.check import check
from shardwise.training.checkpoints.load import load
from shardwise.training.checkpoints.save import save
from shardwise.training.data_loader import DataLoader
from shardwise.training.parallelize import parallelize

__all__ = ["DataLoader", "check", "load", "parallelize", "save"]
