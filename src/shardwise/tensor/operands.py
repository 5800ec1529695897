"""Brings an op's operands, plain or sharded, into the layouts that it needs."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from shardwise._torch.tensors import version
from shardwise.mesh import DeviceMesh
from shardwise.tensor.dtensor import DTensor, Reduced, wrap
from shardwise.tensor.gradients import enter
from shardwise.tensor.layout import Layout
from shardwise.tensor.redistribute import combine, move


def shard_of(value: Tensor, layout: Layout) -> Tensor:
    """This rank's shard of `value` in `layout`. It may share memory with `value` or a cache, so do not write to it."""
    if not isinstance(value, DTensor):
        source = Layout(layout.mesh, value.shape)
        return move(enter(value, source), source, layout)
    source, shard = value._layout, value._local
    if not source.partial or layout.partial or layout.mesh is not source.mesh:
        return move(shard, source, layout)
    known, tracked = value._reduced, shard.requires_grad and torch.is_grad_enabled()
    if known and known.versions == (version(shard), version(known.shard)) and known.shard.requires_grad >= tracked:
        return move(known.shard if tracked else known.shard.detach(), known.layout, layout)
    result = move(shard, source, layout)
    versions = version(shard), version(result)
    value._reduced = None if None in versions else Reduced(versions, result, layout)
    return result


def moved(value: Tensor, layout: Layout) -> DTensor:
    """`value` in `layout`, for reading."""
    return value if isinstance(value, DTensor) and value._layout is layout else wrap(shard_of(value, layout), layout)


def finished(value: DTensor) -> DTensor:
    """`value` without a partial sum, for reading."""
    return moved(value, value._layout.with_partial(())) if value._layout.partial else value


def lifted(value: Tensor, mesh: DeviceMesh) -> DTensor:
    """`value` as a DTensor on `mesh`: a plain tensor counts as replicated."""
    if not isinstance(value, DTensor):
        return moved(value, Layout(mesh, value.shape))
    layout = value._layout
    return value if layout.mesh is mesh else moved(value, Layout(mesh, layout.shape, layout.shardings, layout.partial))


def result_of(shard: Tensor, layout: Layout) -> DTensor:
    """Wraps an op's result. A single number's sum is reduced at once, so that one rank alone may read it."""
    if layout.partial and not layout.shape:
        return wrap(combine(shard, layout.mesh, layout.partial), layout.with_partial(()))
    return wrap(shard, layout)


def mesh_of(values: Iterable[Any]) -> DeviceMesh:
    """The one mesh of the DTensors among `values`. Meshes that differ only in their axes' names count as one."""
    first, *others = (value._layout.mesh for value in values if isinstance(value, DTensor))
    for other in others:
        if other is not first and (other.shape, other._ranks) != (first.shape, first._ranks):
            raise ValueError(f"The operands lie on {first} and on {other}. Move one with .redistribute(mesh, ...).")
    return first
