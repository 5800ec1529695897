"""Stands for `torch.distributed.tensor.placement_types`."""

from shardwise.tensor.placements import Partial, Placement, Replicate, Shard

__all__ = ["Partial", "Placement", "Replicate", "Shard"]
