"""Views that keep some elements: basic indexing, narrow, select, split and the like.

Elements stay on the ranks that hold them. So `x[0]` of a sharded batch lies on one rank, and is a true view there.
"""

import functools
import itertools
import operator
from typing import Any

import torch
from torch import Tensor

from shardwise.tensor.dispatch import Op, rule
from shardwise.tensor.dtensor import DTensor
from shardwise.tensor.fallback import fallback
from shardwise.tensor.layout import CACHE_SIZE, Layout
from shardwise.tensor.operands import lifted, mesh_of
from shardwise.tensor.reshaping import sliced
from shardwise.tensor.rules.view import frozen, view_in, view_of
from shardwise.tensor.sharding import Sharding, axes_of, simple_sharding

Entry = int | tuple[int | None, int | None, int | None] | None
"""One entry of a basic index without an ellipsis. A slice is written as a tuple, which can be a key."""

WHOLE: Entry = (None, None, None)


def simply_sharded(layout: Layout, dim: int) -> Layout:
    """`layout` with the default sharding of `dim` by the same axes, of which any slice has a sharding."""
    return layout.with_sharding(
        dim, simple_sharding(layout.shape[dim], axes_of(layout.shardings[dim]), layout.mesh.shape)
    )


@functools.lru_cache(CACHE_SIZE)
def _indexing(layout: Layout, entries: tuple[Entry, ...]) -> tuple[Layout, tuple[Any, ...], Layout, torch.Size]:
    """Where the tensor must be, the index of the shard, the layout that it gives, and the final shape.

    A position in a sharded dim is taken as a slice of length 1, which a reshape then removes.
    """
    index = [slice(*entry) if isinstance(entry, tuple) else entry for entry in entries]
    given = tuple(index)
    final = layout.stand_in()[given]
    source, local, dim = layout, list(index), 0
    shardings: list[Sharding] = []
    for place, entry in enumerate(index):
        if entry is None:
            shardings.append(())
            continue
        if isinstance(entry, int) and layout.axes(dim):
            entry = index[place] = slice(entry, entry + 1 or None)
        if isinstance(entry, slice):
            places = range(layout.shape[dim])[entry]
            if sliced(source, dim, places) is None:
                source = simply_sharded(source, dim)
            sharding, local[place] = sliced(source, dim, places)  # type: ignore[misc]
            shardings.append(sharding)
        dim += 1
    result = final if tuple(index) == given else layout.stand_in()[tuple(index)]
    target = Layout(layout.mesh, result.shape, (*shardings, *layout.shardings[dim:]), layout.partial)
    return source, tuple(local), target.like(result), final.shape


def basic_index(input: DTensor, entries: tuple[Entry, ...]) -> Any:
    source, index, target, shape = _indexing(input._layout, entries)
    result = input._lazy.sliced(index, source, target) if input._lazy and source is input._layout else None
    if result is None:
        input = view_in(input, source)
        result = view_of(input, input._local[index], target)
    return result if shape == target.shape else result.view(shape)


def wrapped_dim(dim: Any, ndim: int) -> int:
    dim = operator.index(dim)
    if not -max(ndim, 1) <= dim < max(ndim, 1):
        raise IndexError(f"Dimension out of range: a tensor of {ndim} dims has no dim {dim}.")
    return dim % max(ndim, 1)


@rule("select")
def select(func: Op, input: DTensor, dim: int, index: int) -> DTensor:
    return basic_index(input, (*[WHOLE] * wrapped_dim(dim, input.ndim), operator.index(index)))


@rule("narrow")
def narrow(func: Op, input: Tensor, dim: int, start: int, length: int) -> Tensor:
    start, length = operator.index(start), operator.index(length)
    if not isinstance(input, DTensor):
        return func(input, dim, start, length)
    func(input._layout.stand_in(), dim, start, length)
    start += input.shape[dim] if start < 0 else 0
    return basic_index(input, (*[WHOLE] * wrapped_dim(dim, input.ndim), (start, start + length, None)))


@functools.lru_cache(CACHE_SIZE)
def _splitting(func: Op, layout: Layout, how: Any, dim: int) -> tuple[Layout, list[Layout]] | None:
    parts = func(layout.stand_in(), how, dim)
    dim %= len(layout.shape)
    edges = [0, *itertools.accumulate(part.shape[dim] for part in parts)]
    if edges[-1] != layout.shape[dim]:  # tensor_split's parts can overlap
        return None
    ranges = [range(*pair) for pair in itertools.pairwise(edges)]
    source = layout if all(sliced(layout, dim, places) for places in ranges) else simply_sharded(layout, dim)
    shardings = [sliced(source, dim, places)[0] for places in ranges]  # type: ignore[index]
    targets = [
        source.with_sharding(dim, sharding, part.shape[dim]).like(part)
        for sharding, part in zip(shardings, parts, strict=True)
    ]
    return source, targets


@rule("split split_with_sizes chunk tensor_split unsafe_split unsafe_chunk")
def split(func: Op, input: Tensor, *args: Any, dim: int = 0, **named: Any) -> Any:
    given = (*args, *named.values(), dim)  # each op has its own name for the sizes, and the dim may follow by position
    how, dim = frozen(given[:2])
    if not isinstance(input, DTensor):
        return func(input, how, dim)
    plan = _splitting(func, input._layout, how, dim)
    if plan is None:
        return fallback(func, input, how, dim)
    input = view_in(input, plan[0])
    shards = input._local.split_with_sizes([layout.local_shape[dim] for layout in plan[1]], dim)
    return tuple(view_of(input, shard, layout) for shard, layout in zip(shards, plan[1], strict=True))


@rule("hsplit vsplit dsplit")
def split_named(func: Op, input: DTensor, sections: Any) -> Any:
    func(input._layout.stand_in(), sections)
    dim = {"vsplit": 0, "hsplit": min(1, input.ndim - 1), "dsplit": 2}[func.__name__]
    return torch.tensor_split(input, sections, dim)


@rule("unbind")
def unbind(func: Op, input: DTensor, dim: int = 0) -> tuple[Tensor, ...]:
    return tuple(part.squeeze(dim) for part in input.split(1, dim)) if input.size(dim) else ()


@rule("T.unfold")
def unfold(func: Op, input: DTensor, dimension: int, size: int, step: int) -> DTensor:
    """Windows overlap, so their dim must be whole. Its axes move to the longest other dim, a free one if possible."""
    layout = input._layout
    result = func(layout.stand_in(), dimension, size, step)
    others = [dim for dim in range(input.ndim) if dim != dimension % input.ndim]
    if not input.ndim or (layout.axes(dimension) and not others):
        return fallback(func, input, dimension, size, step)
    if axes := axes_of(layout.shardings[dimension]):
        home = max(others, key=lambda dim: (not layout.axes(dim), layout.shape[dim]))
        axes = tuple(sorted((*axes_of(layout.shardings[home]), *axes)))
        if layout.mesh._time in axes:  # microbatches cannot exchange elements
            return fallback(func, input, dimension, size, step)
        sharding = simple_sharding(layout.shape[home], axes, layout.mesh.shape)
        input = view_in(input, layout.with_sharding(dimension % input.ndim, ()).with_sharding(home, sharding))
        layout = input._layout
    shardings = [() if dim == dimension % input.ndim else sharding for dim, sharding in enumerate(layout.shardings)]
    target = Layout(layout.mesh, result.shape, (*shardings, ()), layout.partial).like(result)
    return view_of(input, func(input._local, dimension, size, step), target)


def _with_part_replaced(input: Tensor, src: Tensor, dim: int, entry: Any) -> Tensor:
    result = lifted(input, mesh_of([input, src])).clone()
    part = result[(*[slice(None)] * wrapped_dim(dim, input.ndim), entry)]
    if part.shape != src.shape:
        raise RuntimeError(f"src has shape {list(src.shape)}, but the part that it replaces has {list(part.shape)}.")
    part.copy_(src)
    return result


@rule("select_scatter")
def select_scatter(func: Op, input: Tensor, src: Tensor, dim: int, index: int) -> Tensor:
    return _with_part_replaced(input, src, dim, index)


@rule("slice_scatter")
def slice_scatter(
    func: Op, input: Tensor, src: Tensor, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1
) -> Tensor:
    return _with_part_replaced(input, src, dim, slice(start, end, step))


@rule(
    "narrow_copy select_copy expand_copy permute_copy squeeze_copy unsqueeze_copy transpose_copy t_copy unfold_copy "
    "diagonal_copy"
)
def copy_of_view(func: Op, input: Tensor, /, *args: Any, **kwargs: Any) -> Tensor:
    view = getattr(input, func.__name__.removesuffix("_copy"))(*args, **kwargs)
    return view.clone(memory_format=torch.contiguous_format)
