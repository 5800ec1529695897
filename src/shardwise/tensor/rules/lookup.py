"""Reading by tensors of positions along one dim: gather, index_select, searches and the like.

If that dim is sharded, each rank reads the positions that it holds and gives zeros for the rest: a partial sum.
"""

from typing import Any

import torch
from torch import Tensor

from shardwise._torch.tensors import assert_on_device
from shardwise.tensor.dispatch import Op, rule
from shardwise.tensor.dtensor import DTensor
from shardwise.tensor.fallback import fallback
from shardwise.tensor.layout import Layout
from shardwise.tensor.rules.labelled import by_equations, filled, run_filled
from shardwise.tensor.rules.slicing import wrapped_dim
from shardwise.tensor.solver import Dims, Labels, Shapes, equation, run, solve


def held_places(ids: Tensor, layout: Layout, dim: int) -> tuple[Tensor, Tensor]:
    """Where each of `ids` lies in this rank's shard of `dim` (0 if elsewhere), and whether it lies there at all."""
    places, held, offset = torch.zeros_like(ids), torch.zeros_like(ids, dtype=torch.bool), 0
    for start, stop in layout.spans()[dim]:
        inside = (ids >= start) & (ids < stop)
        places, held = torch.where(inside, ids + (offset - start), places), held | inside
        offset += stop - start
    return places, held


def check_range(ids: Tensor, length: int) -> None:
    """An id that no rank holds would otherwise count as zeros."""
    if ids.is_cuda:  # as in PyTorch's own kernels, the GPU checks, and the host does not wait
        assert_on_device(((ids >= 0) & (ids < length)).all(), f"index out of range, in a dim of {length}")
    elif ids.numel() and not ids.is_meta:
        lowest, highest = map(int, ids.aminmax())
        if lowest < 0 or highest >= length:
            raise IndexError(f"index out of range: the ids go from {lowest} to {highest}, in a dim of {length}.")


def sums_picks(input: Tensor, dim: int, count: int) -> bool:
    """Whether to pick `count` entries of a sharded dim as a partial sum: only if that sends less than resharding."""
    if not isinstance(input, DTensor) or input.dtype == torch.bool:
        return False
    return bool(input._layout.axes(dim)) and 0 < count <= max(1, input.shape[dim] // 2)


def matching_dims(shapes: Shapes, dim: int) -> Dims:
    """Labels for the dims other than `dim` in which `shapes` are all as long. The rest stay whole."""
    lengths = zip(*(shape for shape in shapes if shape is not None), strict=False)
    return tuple(each if each != dim and len(set(found)) == 1 else None for each, found in enumerate(lengths))


def _gathering(shapes: Shapes, dim: int, summed: bool) -> Labels:
    shared = matching_dims(shapes, dim)
    source = (*shared[:dim], "source" if summed else None, *shared[dim + 1 :])
    picks = (*shared[:dim], "picks", *shared[dim + 1 :])
    return Labels([source, picks], [picks])


def _selecting(shapes: Shapes, dim: int, summed: bool) -> Labels:
    before, after = range(dim), range(dim + 1, len(shapes[0] or ()))
    return Labels([(*before, "source" if summed else None, *after), ("picks",)], [(*before, "picks", *after)])


def _picked(func: Op, input: Tensor, dim: int, index: Tensor, whole_slices: bool) -> Any:
    summed = sums_picks(input, dim, index.shape[0 if whole_slices else dim])
    plan, shards = solve(_selecting if whole_slices else _gathering, (input, index), dim, summed)
    (source, ids), layout = shards, plan.inputs[0]
    assert layout is not None
    if not layout.axes(dim):
        return plan.result(func(source, dim, ids), shards)
    check_range(ids, layout.shape[dim])
    places, held = held_places(ids, layout, dim)
    if whole_slices:
        held = held.view(len(held), *[1] * (source.ndim - dim - 1))
    return plan.result(func(filled(source, [dim]), dim, places).masked_fill(~held, 0), shards)


@rule("gather")
def gather(func: Op, input: Tensor, dim: int, index: Tensor, *, sparse_grad: bool = False) -> Any:
    if sparse_grad and input.requires_grad:
        raise ValueError("A sharded tensor cannot have a sparse gradient. Use sparse_grad=False.")
    if input.ndim != index.ndim or not input.ndim:
        return fallback(func, input, dim, index)
    return _picked(func, input, wrapped_dim(dim, input.ndim), index, whole_slices=False)


@rule("index_select")
def index_select(func: Op, input: Tensor, dim: int, index: Tensor) -> Any:
    if not input.ndim or index.ndim > 1:
        return fallback(func, input, dim, index)
    return _picked(func, input, wrapped_dim(dim, input.ndim), index.flatten(), whole_slices=True)


def _taking(shapes: Shapes, dim: int) -> Labels:
    before, after = range(dim), range(dim + 1, len(shapes[0] or ()))
    return Labels([(*before, None, *after), (*before, "picks", *after)], [(*before, "picks", *after)])


@rule("take_along_dim")
def take_along_dim(func: Op, input: Tensor, indices: Tensor, dim: int | None = None) -> Any:
    if dim is None:
        return input.flatten().gather(0, indices.flatten())
    if input.ndim != indices.ndim or not input.ndim:
        return fallback(func, input, indices, dim)
    return run_filled(_taking, lambda *shards: func(*shards, dim), (input, indices), wrapped_dim(dim, input.ndim))


@rule("take")
def take(func: Op, input: Tensor, index: Tensor) -> Any:
    return input.flatten()[index.flatten()].view(index.shape)


@rule("F.one_hot")
def one_hot(func: Op, tensor: Tensor, num_classes: int = -1) -> Any:
    if num_classes == -1:
        num_classes = int(tensor.max()) + 1
    return run_filled(equation("... -> ... _"), lambda shard: func(shard, num_classes), (tensor,))


@rule("torch.isin")
def isin(func: Op, elements: Any, test_elements: Any, **options: bool) -> Any:
    if not isinstance(elements, Tensor):
        return fallback(func, elements, test_elements, **options)
    tests = " _" * getattr(test_elements, "ndim", 0)
    return run(equation(f"..., {tests} -> ..."), lambda *shards: func(*shards, **options), (elements, test_elements))


@rule("torch.searchsorted")
def searchsorted(func: Op, sorted_sequence: Tensor, input: Any, *, sorter: Any = None, **options: Any) -> Any:
    if not isinstance(input, Tensor) or (sorted_sequence.ndim > 1 and sorted_sequence.shape[:-1] != input.shape[:-1]):
        return fallback(func, sorted_sequence, input, sorter=sorter, **options)

    def search(sequence: Tensor, values: Tensor, order: Tensor | None) -> Tensor:
        return func(sequence.contiguous(), values.contiguous(), sorter=order, **options)

    text = "_, ..., _ -> ..." if sorted_sequence.ndim == 1 else "... _, ... v, ... _ -> ... v"
    return run(equation(text), search, (sorted_sequence, input, sorter))


by_equations({"torch.bucketize": "..., _ -> ..."})
