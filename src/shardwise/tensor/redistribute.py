"""Carries out planned moves on local tensors."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from shardwise.collectives.operands import dense
from shardwise.mesh import DeviceMesh
from shardwise.tensor.layout import Layout
from shardwise.tensor.moves import Exchange, Once, Part, Side, Sum, Take, plan_move


def move(piece: Tensor, source: Layout, target: Layout) -> Tensor:
    """This rank's piece in `target`. It is differentiable, and may be `piece` itself or a view of it."""
    if source is target:
        return piece
    for step in plan_move(source, target):
        if isinstance(step, Take):
            piece = piece[step.where]
        elif isinstance(step, Sum):
            piece = combine(piece, source.mesh, step.axes)
        elif isinstance(step, Once):
            piece = keep_if(piece, step.keep)
        else:
            piece = exchanged(piece, step, _device(piece, source, target))
    return piece


def exchanged(piece: Tensor, step: Exchange, device: torch.device) -> Tensor:
    """The piece that `step` leaves on this rank, on `device`. It is differentiable."""
    if piece.requires_grad and torch.is_grad_enabled():
        return _Exchanging.apply(piece, step, device)
    return _exchange(piece, step, device)


def combine(piece: Tensor, mesh: DeviceMesh, axes: tuple[int, ...], op: str = "sum") -> Tensor:
    """All-reduces along `axes`. Only a sum is differentiable."""
    if not axes or piece.is_meta:
        return piece
    if op == "sum" and piece.requires_grad and torch.is_grad_enabled():
        return _Summing.apply(piece, mesh, axes)
    piece = dense(piece)
    result = torch.empty_like(piece, memory_format=torch.contiguous_format)
    mesh._group(axes).all_reduce((piece,), (result,), op)
    return result


def keep_if(piece: Tensor, keep: bool) -> Tensor:
    """`piece` or zeros, with the same graph either way, so that backward makes the same calls on every rank."""
    return torch.where(torch.tensor(keep, device=piece.device), piece, piece.new_zeros(()))


def connected(result: Tensor, inputs: Sequence[Any]) -> Tensor:
    """`result`, tied to `inputs` so that backward reaches them even where this rank's piece did not use them."""
    tracked = [each for each in inputs if isinstance(each, Tensor) and each.requires_grad]
    if not tracked or not torch.is_grad_enabled() or not (result.is_floating_point() or result.is_complex()):
        return result
    return _Connecting.apply(result, *tracked)


class _Summing(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, piece: Tensor, mesh: DeviceMesh, axes: tuple[int, ...]) -> Tensor:
        ctx.along = mesh, axes
        return combine(piece, mesh, axes)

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
    def forward(ctx: Any, piece: Tensor, step: Exchange, device: torch.device) -> Tensor:
        ctx.step, ctx.device = step, piece.device
        return _exchange(piece, step, device)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        run = _Exchanging.apply if grad.requires_grad else _exchange
        return run(grad, ctx.step.transposed(), ctx.device), None, None


def _device(piece: Tensor, source: Layout, target: Layout) -> torch.device:
    if target.outside:
        return torch.device("meta")
    return torch.device(target.mesh.device_type) if source.outside else piece.device


def _exchange(piece: Tensor, step: Exchange, device: torch.device) -> Tensor:
    source, target, group = step.source, step.target, step.group
    result = (torch.empty if target.exact else torch.zeros)(target.shape, dtype=piece.dtype, device=device)
    if piece.is_meta and result.is_meta:
        return result
    like = result if piece.is_meta else piece
    sent = received = _pack(piece, source, like)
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


def _pack(piece: Tensor, side: Side, like: Tensor) -> Tensor:
    if side.direct and not piece.is_meta:
        return dense(piece).view(-1)
    buffer = like.new_empty(sum(side.counts))
    for part, share in zip(side.parts, buffer.split_with_sizes(side.counts), strict=True):
        if part is not None:
            share.view(part.shape).copy_(piece[part.where])
    return buffer
