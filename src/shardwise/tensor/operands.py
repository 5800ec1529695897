"""Brings an op's operands, plain or sharded, into the layouts that it needs."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardwise._torch.tensors import version
from shardwise.mesh import DeviceMesh
from shardwise.tensor.dtensor import DTensor, wrap
from shardwise.tensor.gradients import enter
from shardwise.tensor.layout import Layout
from shardwise.tensor.redistribute import combine, move


class Reduced(NamedTuple):
    """A pending sum that has been finished once, and need not be again while neither side changes."""

    versions: tuple[int | None, int | None]
    piece: Tensor
    layout: Layout


def piece_of(value: Tensor, layout: Layout) -> Tensor:
    """This rank's piece of `value` in `layout`. It may share memory with `value` or a cache, so do not write to it."""
    if not isinstance(value, DTensor):
        source = Layout(layout.mesh, value.shape)
        return move(enter(value, source), source, layout)
    source, piece = value._layout, value._local
    if not source.partial or layout.partial or layout.mesh is not source.mesh:
        return move(piece, source, layout)
    known, tracked = value._reduced, piece.requires_grad and torch.is_grad_enabled()
    if known and known.versions == (version(piece), version(known.piece)) and known.piece.requires_grad >= tracked:
        return move(known.piece if tracked else known.piece.detach(), known.layout, layout)
    result = move(piece, source, layout)
    versions = version(piece), version(result)
    value._reduced = None if None in versions else Reduced(versions, result, layout)
    return result


def moved(value: Tensor, layout: Layout) -> DTensor:
    """`value` in `layout`, for reading."""
    return value if isinstance(value, DTensor) and value._layout is layout else wrap(piece_of(value, layout), layout)


def finished(value: DTensor) -> DTensor:
    """`value` without a pending sum, for reading."""
    return moved(value, value._layout.with_partial(())) if value._layout.partial else value


def lifted(value: Tensor, mesh: DeviceMesh) -> DTensor:
    """`value` as a DTensor on `mesh`: a plain tensor counts as replicated."""
    if not isinstance(value, DTensor):
        return moved(value, Layout(mesh, value.shape))
    layout = value._layout
    return value if layout.mesh is mesh else moved(value, Layout(mesh, layout.shape, layout.cuts, layout.partial))


def result_of(piece: Tensor, layout: Layout) -> DTensor:
    """Wraps an op's result. A single number's sum is finished at once, so that one rank alone may read it."""
    if layout.partial and not layout.shape:
        return wrap(combine(piece, layout.mesh, layout.partial), layout.with_partial(()))
    return wrap(piece, layout)


def mesh_of(values: Iterable[Any]) -> DeviceMesh:
    """The one mesh of the DTensors among `values`. Meshes that differ only in their axes' names count as one."""
    first, *others = (value._layout.mesh for value in values if isinstance(value, DTensor))
    for other in others:
        if other is not first and (other.shape, other._ranks) != (first.shape, first._ranks):
            raise ValueError(f"The operands lie on {first} and on {other}. Move one with .redistribute(mesh, ...).")
    return first
