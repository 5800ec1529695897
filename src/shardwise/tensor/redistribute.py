"""Carries out a redistribution plan on this rank's shard."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from shardwise.collectives.operands import dense
from shardwise.mesh import DeviceMesh
from shardwise.tensor.layout import Layout
from shardwise.tensor.redistribute_plan import Exchange, Once, Part, Side, Sum, Take, plan_move


def move(shard: Tensor, source: Layout, target: Layout) -> Tensor:
    """This rank's shard in `target`. It is differentiable, and may be `shard` itself or a view of it."""
    if source is target:
        return shard
    for step in plan_move(source, target):
        if isinstance(step, Take):
            shard = shard[step.where]
        elif isinstance(step, Sum):
            shard = combine(shard, source.mesh, step.axes)
        elif isinstance(step, Once):
            shard = keep_if(shard, step.keep)
        else:
            shard = exchanged(shard, step, _device(shard, source, target))
    return shard


def exchanged(shard: Tensor, step: Exchange, device: torch.device) -> Tensor:
    """The shard that `step` leaves on this rank, on `device`. It is differentiable."""
    if shard.requires_grad and torch.is_grad_enabled():
        return _Exchanging.apply(shard, step, device)
    return _exchange(shard, step, device)


def combine(shard: Tensor, mesh: DeviceMesh, axes: tuple[int, ...], op: str = "sum") -> Tensor:
    """All-reduces along `axes`. Only a sum is differentiable."""
    if not axes or shard.is_meta:
        return shard
    if op == "sum" and shard.requires_grad and torch.is_grad_enabled():
        return _Summing.apply(shard, mesh, axes)
    shard = dense(shard)
    result = torch.empty_like(shard, memory_format=torch.contiguous_format)
    mesh._group(axes).all_reduce((shard,), (result,), op)
    return result


def keep_if(shard: Tensor, keep: bool) -> Tensor:
    """`shard` or zeros, with the same graph either way, so that backward makes the same calls on every rank."""
    return torch.where(torch.tensor(keep, device=shard.device), shard, shard.new_zeros(()))


def connected(result: Tensor, inputs: Sequence[Any]) -> Tensor:
    """`result`, tied to `inputs` so that backward reaches them even where this rank's shard did not use them."""
    tracked = [each for each in inputs if isinstance(each, Tensor) and each.requires_grad]
    if not tracked or not torch.is_grad_enabled() or not (result.is_floating_point() or result.is_complex()):
        return result
    return _Connecting.apply(result, *tracked)


class _Summing(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, shard: Tensor, mesh: DeviceMesh, axes: tuple[int, ...]) -> Tensor:
        ctx.along = mesh, axes
        return combine(shard, mesh, axes)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return combine(grad, *ctx.along), None, None


class _Connecting(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, result: Tensor, *inputs: Tensor) -> Tensor:
        ctx.likes = [(each.shape, each.dtype, each.device) for each in inputs]
        ctx.set_materialize_grads(False)
        return result.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        if grad is None:  # the other ranks' inputs get none either
            return (None,) * (1 + len(ctx.likes))
        return grad, *(torch.zeros(shape, dtype=dtype, device=device) for shape, dtype, device in ctx.likes)


class _Exchanging(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, shard: Tensor, step: Exchange, device: torch.device) -> Tensor:
        ctx.step, ctx.device = step, shard.device
        return _exchange(shard, step, device)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        run = _Exchanging.apply if grad.requires_grad else _exchange
        return run(grad, ctx.step.transposed(), ctx.device), None, None


def _device(shard: Tensor, source: Layout, target: Layout) -> torch.device:
    if target.outside:
        return torch.device("meta")
    return torch.device(target.mesh.device_type) if source.outside else shard.device


def _exchange(shard: Tensor, step: Exchange, device: torch.device) -> Tensor:
    source, target, group = step.source, step.target, step.group
    result = (torch.empty if target.exact else torch.zeros)(target.shape, dtype=shard.dtype, device=device)
    if shard.is_meta and result.is_meta:
        return result
    like = result if shard.is_meta else shard
    sent = received = _pack(shard, source, like)
    if group is not None:
        direct = target.direct and not result.is_meta
        received = result.view(-1) if direct else like.new_empty(sum(target.counts))
        if step.op == "all_gather":
            group.all_gather([sent], [received], [target.counts], note=step.note)
        elif step.op == "reduce_scatter":
            group.reduce_scatter([sent], [received], [source.counts], note=step.note)
        else:
            group.all_to_all(sent, received, source.counts, target.counts, note=step.note)
        if direct:
            return result
    for part, share in zip(target.parts, received.split_with_sizes(target.counts), strict=True):
        if part is not None:
            land(share.view(part.shape), result, part, target)
    return result


def land(share: Tensor, result: Tensor, part: Part, side: Side) -> None:
    """Puts an arrived share in its place. Where the side's parts may overlap, `result` began as zeros."""
    if side.exact:
        result[part.where] = share
    else:
        result[part.where] += share


def _pack(shard: Tensor, side: Side, like: Tensor) -> Tensor:
    if side.direct and not shard.is_meta:
        return dense(shard).view(-1)
    buffer = like.new_empty(sum(side.counts))
    for part, share in zip(side.parts, buffer.split_with_sizes(side.counts), strict=True):
        if part is not None:
            share.view(part.shape).copy_(shard[part.where])
    return buffer
