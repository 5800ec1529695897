"""Starting ranks, and what each of them knows about its job."""

from shardwise.runtime.launcher.launching import launch
from shardwise.runtime.simulation import simulate
from shardwise.runtime.world import init, rank, record, world_size

__all__ = ["init", "launch", "rank", "record", "simulate", "world_size"]
