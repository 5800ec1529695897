"""Stands for `torch.distributed.tensor`."""

from shardwise.compat.torch.device_mesh import DeviceMesh, init_device_mesh
from shardwise.compat.torch.tensor.distribute import distribute_module, distribute_tensor
from shardwise.compat.torch.tensor.placement_types import Partial, Placement, Replicate, Shard
from shardwise.tensor import DTensor, empty, full, ones, rand, randn, zeros

__all__ = [
    "DTensor",
    "DeviceMesh",
    "Partial",
    "Placement",
    "Replicate",
    "Shard",
    "distribute_module",
    "distribute_tensor",
    "empty",
    "full",
    "init_device_mesh",
    "ones",
    "rand",
    "randn",
    "zeros",
]
