"""Stands for `torch.distributed.device_mesh`."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from shardwise.mesh import DeviceMesh, UsageError
from shardwise.tensor.pickling import allow_pickling

__all__ = ["DeviceMesh", "init_device_mesh"]


def init_device_mesh(
    device_type: str,
    mesh_shape: Sequence[int],
    *,
    mesh_dim_names: Sequence[str] | None = None,
    backend_override: Mapping[int | str, Any] | None = None,
) -> DeviceMesh:
    """A mesh of the first ranks, in row-major order.

    `backend_override` maps an axis to the backend of its `get_group`, to that backend's options, or to a pair of both.
    """
    if ":" in str(device_type):
        raise UsageError(f"A mesh takes a type of device, and not {device_type!r}. Leave the index out.")
    if not mesh_shape or min(mesh_shape) < 1:
        raise UsageError(f"mesh_shape has a positive size for each axis, as in (2, 4), not {mesh_shape}.")
    grid = torch.arange(math.prod(mesh_shape), device="cpu").view(tuple(mesh_shape))
    mesh = DeviceMesh(device_type, grid, mesh_dim_names=mesh_dim_names)
    allow_pickling()
    chosen: dict[int, tuple[str | None, Any]] = {}
    for key, choice in (backend_override or {}).items():
        if mesh._axis(key) in chosen:
            raise UsageError(f"backend_override has the axis {key!r} by name and by number. Give it once.")
        if not isinstance(choice, tuple):
            choice = (choice, None) if isinstance(choice, str) else (None, choice)
        chosen[mesh._axis(key)] = choice
    mesh._override_backends([chosen.get(axis, (None, None)) for axis in range(mesh.ndim)])
    return mesh
