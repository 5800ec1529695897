"""Sharded tensors."""

from shardwise.tensor import distributed_checkpoint as distributed_checkpoint
from shardwise.tensor import pickling as pickling
from shardwise.tensor import rules as rules
from shardwise.tensor.constructors import distribute_tensor
from shardwise.tensor.custom_ops import local_map, register_rule
from shardwise.tensor.dispatch import add_shortcuts
from shardwise.tensor.dtensor import DTensor
from shardwise.tensor.factories import empty, full, ones, rand, randn, zeros
from shardwise.tensor.placements import Partial, Replicate, Shard

add_shortcuts()

__all__ = [
    "DTensor",
    "Partial",
    "Replicate",
    "Shard",
    "distribute_tensor",
    "empty",
    "full",
    "local_map",
    "ones",
    "rand",
    "randn",
    "register_rule",
    "zeros",
]
