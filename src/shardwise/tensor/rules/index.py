"""Indexing with brackets: reading and writing by positions, slices, tensors of positions and boolean masks."""

import json
import operator
from collections.abc import Sequence
from typing import Any

import numpy
import torch
from torch import Tensor

from shardwise.errors import ShardwiseError
from shardwise.tensor.cuts import Factor, is_simple
from shardwise.tensor.dispatch import Op, rule
from shardwise.tensor.dtensor import DTensor, wrap
from shardwise.tensor.fallback import fallback
from shardwise.tensor.layout import Layout
from shardwise.tensor.operands import lifted, mesh_of, moved, piece_of
from shardwise.tensor.rules.slicing import WHOLE, Entry, basic_index, simply_cut
from shardwise.tensor.solver import Labels, Shapes, solve

Indices = dict[int, Tensor]
"""The tensors of an index, by the first dim that each applies to once the basic entries have been applied."""


def parsed(index: Any, ndim: int) -> tuple[tuple[Entry, ...], Indices] | None:
    """Splits an index into its basic entries and its tensors. None for a form that is left to the fallback."""
    items = [_item(each) for each in (index if isinstance(index, tuple) else (index,))]
    if any(item is NotImplemented for item in items) or (isinstance(index, list) and items[0].ndim != 1):
        return None
    used = sum(_dims_taken(item) for item in items)
    if used > ndim or sum(item is Ellipsis for item in items) > 1:
        return None
    entries: list[Entry] = []
    tensors: Indices = {}
    for item in items:
        if item is Ellipsis:
            entries += [WHOLE] * (ndim - used)
        elif isinstance(item, Tensor):
            tensors[sum(not isinstance(entry, int) for entry in entries)] = item
            entries += [WHOLE] * _dims_taken(item)
        else:
            entries.append(item)
    return tuple(entries), tensors


def _item(item: Any) -> Any:
    if item is None or item is Ellipsis or type(item) is int:
        return item
    if isinstance(item, slice):
        return tuple([None if end is None else operator.index(end) for end in (item.start, item.stop, item.step)])
    if isinstance(item, Sequence | numpy.ndarray):
        if not isinstance(item, numpy.ndarray) and not all(isinstance(each, int | Sequence) for each in item):
            return NotImplemented
        item = torch.as_tensor(item, dtype=None if len(item) else torch.long, device="cpu")
    if isinstance(item, Tensor) and item.dtype != torch.uint8 and item.ndim:
        return item
    if isinstance(item, bool | numpy.bool_) or getattr(item, "dtype", None) in (torch.bool, torch.uint8):
        return NotImplemented
    return operator.index(item) if hasattr(item, "__index__") else NotImplemented


def _dims_taken(item: Any) -> int:
    if isinstance(item, Tensor) and item.dtype == torch.bool:
        return item.ndim
    return 0 if item is None or item is Ellipsis else 1


def _as_index(entries: tuple[Entry, ...]) -> tuple[Any, ...]:
    return tuple(slice(*entry) if isinstance(entry, tuple) else entry for entry in entries)


def _viewed(input: Tensor, entries: tuple[Entry, ...]) -> Any:
    return basic_index(input, entries) if isinstance(input, DTensor) else input[_as_index(entries)]


def _is_mask(tensors: Indices) -> bool:
    return any(each.dtype == torch.bool for each in tensors.values())


@rule("T.__getitem__")
def getitem(func: Op, input: Tensor, index: Any) -> Any:
    parts = parsed(index, input.ndim)
    if parts is None or (_is_mask(parts[1]) and len(parts[1]) > 1):
        return fallback(func, input, index)
    entries, tensors = parts
    input = _viewed(input, entries)
    if not tensors:
        return input
    if DTensor not in map(type, (input, *tensors.values())):
        return input[_spread(tensors)]
    if _is_mask(tensors):
        return masked(input, *next(iter(tensors.items())))
    return _by_positions(input, tensors)


def _spread(tensors: Indices) -> tuple[Any, ...]:
    index: list[Any] = []
    dim = 0
    for first, tensor in tensors.items():
        index += [*[slice(None)] * (first - dim), tensor]
        dim = first + _dims_taken(tensor)
    return tuple(index)


def _looking_up(shapes: Shapes, dims: tuple[int, ...], carried: tuple[tuple[int, int], ...]) -> Labels:
    """The positions' broadcast dims have negative labels. A carried dim of the input has one of those too."""
    source, *positions = (len(shape or ()) for shape in shapes)
    joint = tuple(range(-max(positions), 0))
    rest = [dim for dim in range(source) if dim not in dims]
    first = dims[0] if dims[-1] - dims[0] == len(dims) - 1 else 0
    inputs = [tuple(dict(carried).get(dim) if dim in dims else dim for dim in range(source))]
    return Labels([*inputs, *(tuple(range(-ndim, 0)) for ndim in positions)], [(*rest[:first], *joint, *rest[first:])])


def _counts_along(positions: Tensor, length: int, others: Sequence[Tensor]) -> int | None:
    """The dim, from the right, along which `positions` is just 0, 1, ... length - 1, if it is."""
    if isinstance(positions, DTensor) and (not positions._layout.is_whole or positions._layout.outside):
        return None
    values = positions._local if isinstance(positions, DTensor) else positions
    if values.numel() != length or not torch.equal(values.flatten().long(), torch.arange(length, device=values.device)):
        return None
    joint = torch.broadcast_shapes(*(each.shape for each in others))
    return next((dim for dim in range(-values.ndim, 0) if values.shape[dim] == length == joint[dim]), None)


def _by_positions(input: Tensor, tensors: Indices) -> Any:
    # An arange over a cut dim, as in `mask[rows, columns]`, only names each row, so the dim keeps its cut.
    carried: dict[int, int] = {}
    for dim, positions in tensors.items():
        if isinstance(input, DTensor) and input._layout.cuts[dim]:
            along = _counts_along(positions, input.shape[dim], list(tensors.values()))
            if along is not None and along not in carried.values():
                carried[dim] = along
    plan, pieces = solve(_looking_up, (input, *tensors.values()), tuple(tensors), tuple(carried.items()))
    local = dict(zip(tensors, pieces[1:], strict=True))
    for dim in carried:
        local[dim] = torch.arange(local[dim].numel(), device=local[dim].device).view(local[dim].shape)
    return plan.result(pieces[0][_spread(local)], pieces)


def masked(input: Tensor, dim: int, mask: Tensor) -> DTensor:
    """`input[..., mask]` with the mask starting at `dim`. Each rank selects from its piece, and they share the counts."""
    if input.shape[dim : dim + mask.ndim] != mask.shape:
        raise IndexError(f"A mask of shape {list(mask.shape)} does not fit dim {dim} on of shape {list(input.shape)}.")
    mesh = mesh_of([input, mask])
    if mesh._coordinate is None:
        raise ShardwiseError("A mask's result has a size that only the ranks of the mesh know. Check get_coordinate().")
    flat, mask = lifted(input, mesh).flatten(dim, dim + mask.ndim - 1), lifted(mask, mesh).flatten()
    layout = flat._layout
    if not layout.homes and not layout.partial:
        layout = layout.with_cut(dim, mask._layout.cuts[0])
    if layout.cuts[dim] and not is_simple(layout.shape[dim], layout.cuts[dim]):
        layout = simply_cut(layout, dim)
    cut = layout.cuts[dim]
    chosen = piece_of(mask, Layout(mesh, mask.shape, [cut]))
    piece = moved(flat, layout)._local[(*[slice(None)] * dim, chosen)]
    if not cut:
        return wrap(piece, layout.with_cut(dim, (), piece.shape[dim]))
    answers = mesh._group(cut[0].axes).exchange(json.dumps(piece.shape[dim]).encode(), "sizes", repr(layout))
    sizes = tuple(map(json.loads, answers))
    return wrap(piece, layout.with_cut(dim, (Factor(sum(sizes), cut[0].axes, sizes),), sum(sizes)))


@rule("masked_select")
def masked_select(func: Op, input: Tensor, mask: Tensor) -> DTensor:
    input, mask = torch.broadcast_tensors(torch.atleast_1d(input), torch.atleast_1d(mask))
    return masked(input, 0, mask)


@rule("T.__setitem__")
def setitem(func: Op, input: Tensor, index: Any, value: Any) -> None:
    parts = parsed(index, input.ndim)
    if not isinstance(input, DTensor):
        whole = [
            each.full_tensor() if isinstance(each, DTensor) else each
            for each in (index if isinstance(index, tuple) else (index,))
        ]
        return func(input, tuple(whole), value.full_tensor() if isinstance(value, DTensor) else value)
    if parts is None or not isinstance(value, Tensor | int | float | complex):
        return fallback(func, input, index, value)
    entries, tensors = parts
    single = not isinstance(value, Tensor) or value.ndim == 0
    if not tensors and not isinstance(value, Tensor):
        basic_index(input, entries).fill_(value)
    elif not tensors:
        target = basic_index(input, entries)
        target.copy_(
            value[(0,) * (value.ndim - target.ndim)]
            if set(value.shape[: max(value.ndim - target.ndim, 0)]) == {1}
            else value
        )
    elif _is_mask(tensors) and len(tensors) == 1 and single:
        target = basic_index(input, entries)
        ((dim, mask),) = tensors.items()
        if target.shape[dim : dim + mask.ndim] != mask.shape:
            raise IndexError(f"A mask of shape {list(mask.shape)} does not fit a tensor of shape {list(target.shape)}.")
        target.masked_fill_(mask[(..., *[None] * (target.ndim - dim - mask.ndim))], value)
    else:
        fallback(func, input, index, value)
    return None
