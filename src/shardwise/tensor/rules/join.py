"""Ops that join tensors or add to their edges: cat, stack and pad."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from shardwise.tensor.cuts import Cut, Factor, axes_of, is_simple, simple_cut
from shardwise.tensor.dispatch import Op, rule
from shardwise.tensor.dtensor import DTensor, wrap
from shardwise.tensor.fallback import fallback
from shardwise.tensor.operands import mesh_of, piece_of
from shardwise.tensor.rules.slicing import wrapped_dim
from shardwise.tensor.solver import Labels, Shapes, run


def _joining(shapes: Shapes, dim: int, stacks: bool) -> Labels:
    # cat passes over an empty 1-D tensor whatever the others' dims, which is how key-value caches begin.
    real = [tuple(shape or ()) for shape in shapes if stacks or shape != (0,)] or [(0,)]
    if len({shape if stacks else (len(shape), *shape[:dim], *shape[dim + 1 :]) for shape in real}) > 1:
        raise RuntimeError(f"Tensors of shapes {[list(shape) for shape in real]} cannot be joined on dim {dim}.")
    dims = tuple(each if stacks or each != dim else None for each in range(len(real[0])))
    inputs = [(None,) if shape == (0,) and not stacks else dims for shape in shapes]
    return Labels(inputs, [(*dims[:dim], None, *dims[dim:]) if stacks else dims])


@rule("torch.stack")
def stack(func: Op, tensors: Sequence[Tensor], dim: int = 0) -> Any:
    return run(_joining, lambda *pieces: func(pieces, dim), tensors, wrapped_dim(dim, tensors[0].ndim + 1), True)


@rule("torch.cat torch.concat torch.concatenate")
def cat(func: Op, tensors: Sequence[Tensor], dim: int = 0) -> Any:
    dim = wrapped_dim(dim, max(each.ndim for each in tensors))
    cut = [each for each in tensors if isinstance(each, DTensor) and each.ndim > dim and each._layout.axes(dim)]
    if not any(each.shape[dim] for each in cut):
        return run(_joining, lambda *pieces: func(pieces, dim), tensors, dim, False)

    mesh_of(tensors)
    _joining([each.shape for each in tensors], dim, False)
    lead = max(cut, key=lambda each: each.shape[dim])._layout.with_partial(())
    lengths = [0 if each.shape == (0,) else each.shape[dim] for each in tensors]
    if len(cut) == len(tensors) and len({(each.shape[dim], each._layout.cuts[dim]) for each in cut}) == 1:
        whole, parts = lead.cuts[dim], [lead.cuts[dim]] * len(tensors)  # the result has a block for each
    else:
        alone = len(cut) == 1 and is_simple(lead.shape[dim], lead.cuts[dim])
        before = sum(lengths[: next(place for place, each in enumerate(tensors) if each is cut[0])])
        whole = (
            _grown(lead.cuts[dim], before, sum(lengths))
            if alone
            else simple_cut(sum(lengths), axes_of(lead.cuts[dim]), lead.mesh.shape)
        )
        parts = [_between(whole, *span) for span in itertools.pairwise([0, *itertools.accumulate(lengths)])]
    pieces = [
        piece_of(each, lead.with_cut(dim, part, length))
        if each.shape != (0,)
        else torch.empty(0, dtype=each.dtype, device=cut[0]._local.device)
        for each, part, length in zip(tensors, parts, lengths, strict=True)
    ]
    return wrap(func(pieces, dim), lead.with_cut(dim, whole, sum(lengths)))


def _grown(cut: Cut, before: int, length: int) -> Cut:
    """The first rank takes what comes before the cut operand, and the last what comes after, so nothing moves."""
    sizes = list(cut[0].sizes)
    sizes[0] += before
    sizes[-1] += length - before - cut[0].length
    return (Factor(length, cut[0].axes, tuple(sizes)),)


def _between(cut: Cut, start: int, stop: int) -> Cut:
    edges = [min(max(edge, start), stop) for edge in (0, *itertools.accumulate(cut[0].sizes))]
    return (Factor(stop - start, cut[0].axes, tuple(high - low for low, high in itertools.pairwise(edges))),)


def _padding(shapes: Shapes, padded: tuple[int, ...]) -> Labels:
    dims = tuple(None if dim in padded else dim for dim in range(len(shapes[0] or ())))
    return Labels([dims], [dims])


@rule("F.pad")
def pad(func: Op, input: DTensor, pad: Sequence[int], mode: str = "constant", value: float | None = None) -> Any:
    if mode != "constant" or len(pad) % 2 or len(pad) > 2 * input.ndim:
        return fallback(func, input, pad, mode, value)
    edges = {input.ndim - 1 - place // 2: (int(pad[place]), int(pad[place + 1])) for place in range(0, len(pad), 2)}
    local, result = list(pad), input
    for dim, (before, after) in edges.items():
        if (before or after) and input._layout.axes(dim):
            result = _padded(result, dim, before, after, value or 0)
            local[2 * (input.ndim - 1 - dim)] = local[2 * (input.ndim - 1 - dim) + 1] = 0
    padded = tuple(dim for dim in edges if any(local[2 * (input.ndim - 1 - dim) :][:2]))
    return run(_padding, lambda piece: func(piece, local, mode, value), (result,), padded)


def _padded(input: Any, dim: int, before: int, after: int, value: float) -> Any:
    def filling(length: int) -> Tensor:
        shape = [max(length, 0) if each == dim else size for each, size in enumerate(input.shape)]
        return torch.full((), value, dtype=input.dtype, device=input.device).expand(shape)

    grown = torch.cat([filling(before), input, filling(after)], dim)
    return grown.narrow(dim, max(-before, 0), input.shape[dim] + before + after)
