"""Ops that join tensors or add to their edges: cat, stack, pad and the like."""

import itertools
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from shardwise.tensor.dispatch import Op, rule
from shardwise.tensor.dtensor import DTensor, wrap
from shardwise.tensor.fallback import fallback
from shardwise.tensor.operands import mesh_of, shard_of
from shardwise.tensor.rules.labelled import is_sharded, run_filled
from shardwise.tensor.rules.slicing import wrapped_dim
from shardwise.tensor.sharding import Factor, Sharding, axes_of, is_simple, simple_sharding, with_axis
from shardwise.tensor.solver import Labels, Shapes, run

_MOST_REPEATS = 8
_ndim_of = operator.attrgetter("ndim")


def _joining(shapes: Shapes, dim: int) -> Labels:
    # cat passes over an empty 1-D tensor whatever the others' dims, which is how key-value caches begin.
    real = [tuple(shape or ()) for shape in shapes if shape != (0,)] or [(0,)]
    if len({(len(shape), *shape[:dim], *shape[dim + 1 :]) for shape in real}) > 1:
        raise RuntimeError(f"Tensors of shapes {[list(shape) for shape in real]} cannot be joined on dim {dim}.")
    dims = tuple(None if each == dim else each for each in range(len(real[0])))
    return Labels([(None,) if shape == (0,) else dims for shape in shapes], [dims])


def _stacking(shapes: Shapes, dim: int) -> Labels:
    if len(set(shapes)) > 1:
        raise RuntimeError(f"stack takes tensors of one shape, not {[list(shape or ()) for shape in shapes]}.")
    dims = tuple(range(len(shapes[0] or ())))
    return Labels([dims] * len(shapes), [(*dims[:dim], None, *dims[dim:])])


@rule("torch.stack")
def stack(func: Op, tensors: Sequence[Tensor], dim: int = 0) -> Any:
    return run(_stacking, lambda *shards: func(shards, dim), tensors, wrapped_dim(dim, tensors[0].ndim + 1))


@rule("torch.cat torch.concat torch.concatenate")
def cat(func: Op, tensors: Sequence[Tensor], dim: int = 0) -> Any:
    dim = wrapped_dim(dim, max(map(_ndim_of, tensors)))
    sharded = [
        each
        for each in tensors
        if type(each) is DTensor and dim in each._layout.homes.values() and each._layout.axes(dim)
    ]
    if not any(each.shape[dim] for each in sharded):
        return run(_joining, lambda *shards: func(shards, dim), tensors, dim)

    mesh_of(tensors)
    _joining([each.shape for each in tensors], dim)
    lengths = [0 if each.shape == (0,) else each.shape[dim] for each in tensors]
    lead = max(sharded, key=lambda each: each.shape[dim])
    layout = lead._layout.with_partial(())
    if len(sharded) == len(tensors) and (joined := _in_rank_order(sharded, dim)):
        parts = [_between(joined, *span) for span in itertools.pairwise([0, *itertools.accumulate(lengths)])]
    elif len(sharded) == len(tensors) and (joined := _common_pattern(sharded, dim)):
        parts = [joined] * len(tensors)  # the result has all their blocks
    else:
        edges = [0, *itertools.accumulate(lengths)]
        if len(sharded) == 1 and is_simple(lead.shape[dim], layout.shardings[dim]):
            place = next(place for place, each in enumerate(tensors) if each is lead)
            joined = _grown(layout.shardings[dim], edges[place], edges[-1])
        else:
            joined = simple_sharding(edges[-1], axes_of(layout.shardings[dim]), layout.mesh.shape)
        parts = [_between(joined, *span) for span in itertools.pairwise(edges)]

    def shard(tensor: Tensor, part: Sharding, length: int) -> Tensor:
        if tensor.shape == (0,):  # it still counts for the result's dtype
            return torch.empty(0, dtype=tensor.dtype, device=lead._local.device)
        return shard_of(tensor, layout.with_sharding(dim, part, length))

    shards, layout = list(map(shard, tensors, parts, lengths)), layout.with_sharding(dim, joined, sum(lengths))
    if any(each.shape == (0,) and each.requires_grad for each in shards):  # its gradient would have no graph
        return wrap(torch.squeeze_copy(func([each.unsqueeze(1) for each in shards]), 1), layout)
    return wrap(func(shards, dim), layout)


def _in_rank_order(tensors: Sequence[Any], dim: int) -> Sharding:
    """The result's sharding if the operands follow each other over the ranks, as the parts of a split do.

    Elements can move between ranks but not between microbatches, so axes within those may share them out afresh.
    """
    mesh, axes = tensors[0]._layout.mesh, axes_of(tensors[0]._layout.shardings[dim])
    inner = axes[axes.index(mesh._time) + 1 :] if mesh._time in axes else ()
    if joined := _chained(tensors, dim, ()):
        return joined
    if inner and (joined := _chained(tensors, dim, inner)):
        for axis in inner:
            joined = with_axis(joined[0].length, joined, axis, mesh.shape)
    return joined


def _chained(tensors: Sequence[Any], dim: int, ignored: Sequence[int]) -> Sharding:
    factors: list[Factor] = []
    reached = 0
    for each in tensors:
        sharding = (each._layout.unsharded(ignored) if ignored else each._layout).shardings[dim]
        if not is_simple(each.shape[dim], sharding) or (factors and sharding[0].axes != factors[0].axes):
            return ()
        for place in itertools.compress(itertools.count(), sharding[0].sizes):
            if place < reached:
                return ()
            reached = place
        factors += sharding
    sizes = tuple(map(sum, zip(*(factor.sizes for factor in factors), strict=True)))
    return (Factor(sum(sizes), factors[0].axes, sizes),)


def _common_pattern(tensors: Sequence[Any], dim: int) -> Sharding:
    """A sharding that all operands have, or can take, or else none.

    Joined features are often split again. With the shortest one's pattern, each part then still lies on all ranks.
    """
    shortest = min(tensors, key=lambda each: each.shape[dim])
    pattern, length = shortest._layout.shardings[dim], shortest.shape[dim]
    if all(each._layout.shardings[dim] == pattern for each in tensors):
        return pattern
    repeats = (
        dim == shortest.ndim - 1
        and length
        and all(
            not each.shape[dim] % length
            and each.shape[dim] <= _MOST_REPEATS * length
            and axes_of(each._layout.shardings[dim]) == axes_of(pattern)
            for each in tensors
        )
    )
    return pattern if repeats else ()


def _grown(sharding: Sharding, before: int, length: int) -> Sharding:
    """The first rank takes what comes before the sharded operand, and the last what comes after, so nothing moves."""
    sizes = list(sharding[0].sizes)
    sizes[0] += before
    sizes[-1] += length - before - sharding[0].length
    return (Factor(length, sharding[0].axes, tuple(sizes)),)


def _between(sharding: Sharding, start: int, stop: int) -> Sharding:
    edges = [min(max(edge, start), stop) for edge in (0, *itertools.accumulate(sharding[0].sizes))]
    return (Factor(stop - start, sharding[0].axes, tuple(high - low for low, high in itertools.pairwise(edges))),)


@rule("torch.atleast_1d torch.atleast_2d torch.atleast_3d")
def at_least(func: Op, /, *tensors: Any) -> Any:
    given = tensors[0] if len(tensors) == 1 else tensors
    if not isinstance(given, Tensor):
        return tuple(map(func, given))
    shape = func(torch.empty(given.shape, device="meta")).shape
    return given if shape == given.shape else given.view(shape)


@rule("torch.hstack torch.vstack torch.row_stack torch.dstack torch.column_stack")
def named_stack(func: Op, tensors: Sequence[Tensor]) -> Any:
    if func is torch.hstack:
        return torch.cat([torch.atleast_1d(each) for each in tensors], int(tensors[0].ndim > 1))
    if func is torch.column_stack:
        return torch.cat([each.reshape(each.numel(), 1) if each.ndim < 2 else each for each in tensors], 1)
    if func is torch.dstack:
        return torch.cat([torch.atleast_3d(each) for each in tensors], 2)
    return torch.cat([torch.atleast_2d(each) for each in tensors])


def _padding(shapes: Shapes, padded: tuple[int, ...]) -> Labels:
    dims = tuple(None if dim in padded else dim for dim in range(len(shapes[0] or ())))
    return Labels([dims], [dims])


@rule("F.pad")
def pad(func: Op, input: Tensor, pad: Sequence[int], mode: str = "constant", value: float | None = None) -> Any:
    if len(pad) % 2 or len(pad) > 2 * input.ndim:
        return fallback(func, input, pad, mode, value)
    dims = range(input.ndim - 1, input.ndim - 1 - len(pad) // 2, -1)
    edges = {dim: (int(before), int(after)) for dim, before, after in zip(dims, pad[::2], pad[1::2], strict=True)}
    if mode != "constant":
        return run_filled(_padding, lambda shard: func(shard, pad, mode, value), (input,), tuple(dims))
    for dim in dims:
        if any(edges[dim]) and is_sharded(input, dim):
            input, edges[dim] = _padded(input, dim, *edges[dim], value or 0), (0, 0)
    rest = [length for pair in edges.values() for length in pair]
    padded = tuple(dim for dim in dims if any(edges[dim]))
    return run_filled(_padding, lambda shard: func(shard, rest, mode, value), (input,), padded)


def _padded(input: Any, dim: int, before: int, after: int, value: float) -> Any:
    def filling(length: int) -> Tensor:
        shape = [max(length, 0) if each == dim else size for each, size in enumerate(input.shape)]
        return torch.full((), value, dtype=input.dtype, device=input.device).expand(shape)

    grown = torch.cat([filling(before), input, filling(after)], dim)
    return grown.narrow(dim, max(-before, 0), input.shape[dim] + before + after)
