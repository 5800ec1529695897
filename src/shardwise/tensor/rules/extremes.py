"""The largest and smallest elements and their positions, with one device's treatment of ties and NaN."""

import math
from typing import Any

import torch
from torch import Tensor

from shardwise.tensor.dispatch import Op, rule
from shardwise.tensor.dtensor import DTensor
from shardwise.tensor.layout import Layout
from shardwise.tensor.operands import finished
from shardwise.tensor.redistribute import combine
from shardwise.tensor.rules.pointwise import pointwise
from shardwise.tensor.rules.reduction import Dims, locally, reduced_dims


def _side(func: Op) -> str:
    return "max" if "max" in func.__name__ else "min"


def _best(shard: Tensor, layout: Layout, dims: Dims, side: str) -> Tensor:
    """The extreme over all ranks, with its dims kept and no gradient."""
    if any(layout.shape[dim] == 0 for dim in dims):
        raise IndexError(f"The {side} of a dim of length 0 does not exist.")
    if all(shard.shape[dim] for dim in dims):
        mine = (torch.amax if side == "max" else torch.amin)(shard.detach(), dims, True)
    else:
        shape = [1 if dim in dims else length for dim, length in enumerate(shard.shape)]
        mine = shard.new_full(shape, _limits(shard.dtype)[side == "min"])
    return combine(mine, layout.mesh, layout.axes(*dims), side)


def _limits(dtype: torch.dtype) -> tuple[Any, Any]:
    if dtype.is_floating_point:
        return -math.inf, math.inf
    return (False, True) if dtype == torch.bool else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)


def _ties(shard: Tensor, best: Tensor) -> Tensor:
    return (shard == best) | (shard.isnan() & best.isnan())


class _Picking(torch.autograd.Function):
    """Gives `best`, as if it had been made by weighting the shards and summing over the ranks."""

    @staticmethod
    def forward(ctx: Any, shard: Tensor, best: Tensor, weights: Tensor, layout: Layout, dims: Dims) -> Tensor:
        ctx.save_for_backward(weights)
        ctx.along = layout.mesh, layout.axes(*dims)
        return best.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
        return combine(grad, *ctx.along) * ctx.saved_tensors[0], None, None, None, None


def _reduced_result(result: Tensor, input: DTensor, dims: Dims, keepdim: bool) -> DTensor:
    return locally(result if keepdim else result.squeeze(dims), input, dims, keepdim)


def _shared(input: DTensor, dims: Dims, keepdim: bool, side: str, nan_ties: bool) -> DTensor:
    """The extreme, whose gradient all tied elements share evenly."""
    layout, shard = input._layout, input._local
    best = _best(shard, layout, dims, side)
    if shard.requires_grad and torch.is_grad_enabled():
        ties = _ties(shard, best) if nan_ties else shard == best
        count = combine(ties.sum(dims, True), layout.mesh, layout.axes(*dims))
        best = _Picking.apply(shard, best, ties.to(shard.dtype) / count, layout, dims)
    return _reduced_result(best, input, dims, keepdim)


def _first(input: DTensor, dims: Dims, keepdim: bool, side: str) -> tuple[DTensor, DTensor]:
    """The extreme and its first position, counted through `dims`. That element alone has the gradient."""
    layout, shard = input._layout, input._local
    best = _best(shard, layout, dims, side)
    positions = shard.new_zeros((), dtype=torch.long)
    for dim in dims:
        along = layout.positions(dim, shard.device)
        positions = positions * layout.shape[dim] + along.view(len(along), *[1] * (shard.ndim - dim - 1))
    first = _best(torch.where(_ties(shard, best), positions, input.numel()), layout, dims, "min")
    if shard.requires_grad and torch.is_grad_enabled():
        best = _Picking.apply(shard, best, (positions == first).expand(shard.shape), layout, dims)
    return _reduced_result(best, input, dims, keepdim), _reduced_result(first, input, dims, keepdim)


@rule("amax amin")
def extreme(func: Op, input: DTensor, dim: Any = (), keepdim: bool = False) -> DTensor:
    input = finished(input)
    dims = reduced_dims(input, dim)
    if input._layout.axes(*dims):
        return _shared(input, dims, keepdim, _side(func), nan_ties=False)
    return locally(func(input._local, dims, keepdim), input, dims, keepdim)


@rule("aminmax")
def both_extremes(func: Op, input: DTensor, *, dim: Any = None, keepdim: bool = False) -> Any:
    dims = () if dim is None else dim
    return torch.return_types.aminmax((input.amin(dims, keepdim), input.amax(dims, keepdim)))


@rule("max min")
def extreme_with_position(func: Op, input: Any, dim: Any = None, keepdim: bool = False, *, other: Any = None) -> Any:
    if other is not None or isinstance(dim, Tensor):
        return pointwise(func, input, dim if other is None else other)
    input = finished(input)
    dims = reduced_dims(input, dim)
    if not input._layout.axes(*dims):
        return locally(func(input._local) if dim is None else func(input._local, dim, keepdim), input, dims, keepdim)
    if dim is None:
        return _shared(input, dims, False, _side(func), nan_ties=True)
    return getattr(torch.return_types, _side(func))(_first(input, dims, keepdim, _side(func)))


@rule("argmax argmin")
def position(func: Op, input: Any, dim: Any = None, keepdim: bool = False) -> DTensor:
    input = finished(input).detach()
    dims = reduced_dims(input, dim)
    if input._layout.axes(*dims):
        return _first(input, dims, keepdim, _side(func))[1]
    return locally(func(input._local, dim, keepdim), input, dims, keepdim)
