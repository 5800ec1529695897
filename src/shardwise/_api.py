"""The public names of the top-level package."""

from shardwise import collectives, pipelining, sequence
from shardwise.errors import CheckpointError, CollectiveError, FallbackWarning, RankError, ShardwiseError
from shardwise.mesh import DeviceMesh, make_mesh
from shardwise.runtime import init, launch, rank, record, simulate, world_size
from shardwise.tensor import (
    DTensor,
    Partial,
    Replicate,
    Shard,
    distribute_tensor,
    empty,
    full,
    local_map,
    ones,
    rand,
    randn,
    register_rule,
    zeros,
)
from shardwise.training import check, load, parallelize, save

__all__ = [
    "CheckpointError",
    "CollectiveError",
    "DTensor",
    "DeviceMesh",
    "FallbackWarning",
    "Partial",
    "RankError",
    "Replicate",
    "Shard",
    "ShardwiseError",
    "check",
    "collectives",
    "distribute_tensor",
    "empty",
    "full",
    "init",
    "launch",
    "load",
    "local_map",
    "make_mesh",
    "ones",
    "parallelize",
    "pipelining",
    "rand",
    "randn",
    "rank",
    "record",
    "register_rule",
    "save",
    "sequence",
    "simulate",
    "world_size",
    "zeros",
]
