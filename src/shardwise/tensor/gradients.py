"""The gradient convention, and its conversion where plain tensors enter and leave.

Inside the wrapper, a shard's gradient is that of the sum of all ranks' computations. So a replicated value has a
partial sum as its gradient, a partial sum has a replicated one, and no rule needs gradient logic. Outside, a plain
tensor has the true gradient on every rank.
"""

import math
from typing import Any

import torch
from torch import Tensor

from shardwise._torch.tensors import is_view, version
from shardwise.tensor.layout import Layout
from shardwise.tensor.redistribute import combine, move

_SHARE_OF = "_shardwise_share_of"  # on a gradient's storage: its owner, and the axes with shares of one value


def gradient_layout(layout: Layout) -> Layout:
    """The layout in which autograd holds the gradient of a tensor that has `layout`."""
    return layout.with_partial(layout.replicated)


def share(layout: Layout, axes: tuple[int, ...]) -> float:
    """This rank's part of a gradient that the replicas along `axes` have in common.

    The parts are powers of two, so they add up exactly, and none is zero, so an infinite derivative does not turn NaN.
    """
    part = 1.0
    for axis in _in_space(layout, axes):
        ranks = layout.mesh.shape[axis]
        power = 1 << math.ceil(math.log2(ranks))
        part *= (1 if layout.coordinate[axis] < 2 * ranks - power else 2) / power
    return part


def _in_space(layout: Layout, axes: tuple[int, ...]) -> tuple[int, ...]:
    """Over time even a plain tensor's gradient is a partial sum, which accumulation completes."""
    return tuple(axis for axis in axes if axis != layout.mesh._time)


def inner_gradient(shard: Tensor, source: Layout, owner: Layout) -> Tensor:
    """Takes a true gradient, whose shard in `source` is `shard`, to the form in which autograd holds it for `owner`."""
    if source is owner and not owner.replicated and not owner.partial:
        return shard
    common = tuple(axis for axis in owner.replicated if axis in source.replicated)
    shard = move(shard, source, owner.with_partial([axis for axis in owner.replicated if axis not in common]))
    return own_share(shard, owner, common) if common else shard


def own_share(grad: Tensor, owner: Layout, axes: tuple[int, ...]) -> Tensor:
    """This rank's `share` of `grad`, which the replicas along `axes` have in common. `known_gradient` can tell it."""
    grad = grad * share(owner, axes)
    if grad.layout is torch.strided:
        setattr(grad.untyped_storage(), _SHARE_OF, (owner, axes, version(grad)))
    return grad


def known_gradient(grad: Tensor, owner: Layout) -> tuple[Tensor, Layout]:
    """The true gradient for `owner` and its layout, from the one that autograd holds. It never communicates.

    It is replicated along the axes where `grad` is still what `own_share` made, and a
    partial sum along the other replicated ones. Adding to a share, as autograd does for a second use, ends that.
    """
    axes = common_axes(grad, owner)
    return grad / share(owner, axes) if axes else grad, owner.with_partial({*owner.replicated} - {*axes})


def common_axes(grad: Tensor, owner: Layout) -> tuple[int, ...]:
    """The axes along which `grad` is known to be the replicas' shares of one value.

    All ranks must give one answer. Whether an op's backward makes a view or a copy depends on the shape of the shard,
    so a view counts only where every rank holds the whole tensor.
    """
    if grad.layout is not torch.strided or torch.is_grad_enabled():
        return ()
    source, axes, made = getattr(grad.untyped_storage(), _SHARE_OF, (None, (), None))
    if source is None or source.mesh is not owner.mesh or made is None or made != version(grad):
        return ()
    direct = source.matches(owner) and not is_view(grad)
    whole = all(axis in axes for axis, ranks in enumerate(owner.mesh.shape) if ranks > 1)
    return axes if (direct or whole) and {*axes} <= {*owner.replicated} else ()


def enter(plain: Tensor, layout: Layout) -> Tensor:
    """Takes `plain` as this rank's shard in `layout`. Backward sums the replicas' gradients."""
    if layout.outside:
        return plain.detach().to("meta").requires_grad_(plain.requires_grad)
    if plain.requires_grad and torch.is_grad_enabled() and layout.replicated:
        return _Entering.apply(plain, layout)
    return plain


def leave(shard: Tensor, layout: Layout) -> Tensor:
    """Gives out a shard as a plain tensor. Backward counts the replicas once."""
    if shard.requires_grad and torch.is_grad_enabled():
        if not (layout.replicated or layout.partial or layout.outside) and shard.layout == torch.strided:
            return shard.view_as(shard)  # nothing to convert, and an ordinary view may be written to
        return _Leaving.apply(shard, layout)
    return torch.empty(0, dtype=shard.dtype, device=layout.mesh.device_type) if layout.outside else shard.detach()


class _Entering(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, plain: Tensor, layout: Layout) -> Tensor:
        ctx.owner = layout
        return plain

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        owner = ctx.owner
        grad, layout = known_gradient(grad, owner)
        return leave(combine(grad, owner.mesh, _in_space(owner, layout.partial)), owner.with_partial(())), None


class _Leaving(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, shard: Tensor, layout: Layout) -> Tensor:
        ctx.owner = layout
        return leave(shard, layout) if layout.outside or shard.layout != torch.strided else shard

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        owner = ctx.owner
        if owner.outside:
            return grad.new_empty(owner.local_shape, device="meta"), None
        source = owner.with_partial(())
        return inner_gradient(enter(grad, source), source, owner), None
