"""The bodies of `DTensor.to_local`, `full_tensor` and `redistribute`."""

from typing import Any

import torch
from torch import Tensor

from shardwise._torch.tensors import shares_storage
from shardwise.mesh import DeviceMesh, UsageError
from shardwise.tensor.dtensor import DTensor, implements, wrap
from shardwise.tensor.gradients import enter, inner_gradient, known_gradient, leave
from shardwise.tensor.layout import Layout
from shardwise.tensor.operands import shard_of
from shardwise.tensor.placements import Placements, Replicate, Shard, checked, to_layout, to_placements
from shardwise.tensor.redistribute import move
from shardwise.tensor.reduce_ops import averaged_over
from shardwise.tensor.watching import shows_shards

OUTSIDE_SHARD_OF = "_shardwise_shard_of"
"""The attribute by which the empty shard of a rank outside the mesh remembers its tensor, for `from_local`."""


@implements
@shows_shards
def to_local(tensor: DTensor, *, grad_placements: Placements = None) -> Tensor:
    if tensor._terms is not None and tensor._terms.describes(tensor):
        tensor = tensor._terms.base
    if grad_placements is not None and not tensor._layout.outside:
        given = declared_layout(tensor._layout, grad_placements)
        if tensor._local.requires_grad and torch.is_grad_enabled():
            count = averaged_over(given.mesh.shape, grad_placements)
            return _LeavingAs.apply(_current(tensor)._local, tensor._layout, given, count)
    shard = leave(_current(tensor)._local, tensor._layout)
    if tensor._layout.outside:
        setattr(shard, OUTSIDE_SHARD_OF, tensor)
    return shard


@implements
@shows_shards
def full_tensor(tensor: DTensor, *, grad_placements: Placements = None) -> Tensor:
    layout = _current(tensor)._layout
    whole = Layout(layout.mesh, layout.shape)
    if grad_placements is not None:
        replicas = tensor.redistribute(placements=[Replicate()] * layout.mesh.ndim)
        return replicas.to_local(grad_placements=grad_placements).clone()
    if layout.outside:
        return leave(tensor._local, layout)
    if tensor._local.requires_grad and torch.is_grad_enabled():
        return _Gathering.apply(tensor._local, [tensor], whole)
    return _own_shard(tensor, whole)


@implements
@shows_shards
def redistribute(
    tensor: DTensor,
    device_mesh: DeviceMesh | None = None,
    placements: Placements = None,
    *,
    async_op: bool = False,
    forward_dtype: torch.dtype | None = None,
    backward_dtype: torch.dtype | None = None,
) -> DTensor:
    mesh = tensor.device_mesh if device_mesh is None else device_mesh
    if placements is None and isinstance(mesh, DeviceMesh) and mesh is not tensor.device_mesh:
        placements = to_placements(tensor._layout) if mesh.ndim == tensor.device_mesh.ndim else None
    elif placements is None:
        raise UsageError("redistribute needs new placements or another mesh, as in placements=[sw.Replicate()].")
    if tensor._terms is not None and tensor._terms.describes(tensor):
        if (mesh, checked(mesh, placements), forward_dtype) == (tensor.device_mesh, tensor.placements, None):
            return tensor
        tensor = wrap(_current(tensor)._local.clone(), tensor._layout)
    source, layout, dtype = tensor._layout, to_layout(mesh, tensor.shape, placements), forward_dtype or tensor.dtype
    casts = dtype != tensor.dtype or backward_dtype not in (None, dtype)
    tracks = tensor._local.requires_grad and torch.is_grad_enabled()
    leaf: Any = tensor._leaf if tracks and mesh is source.mesh and not source.outside else None
    # Unless a step sums it with the others, a replicated leaf gets a gradient that needs no sum wherever that can be.
    watched = leaf is not None and leaf.axes and not leaf.held and not source.partial
    if watched:
        leaf.watch(tensor._local)
    if layout.matches(source) and not casts:
        return tensor
    if mesh is not source.mesh and backward_dtype not in (None, dtype):
        raise ValueError("Between two meshes, gradients travel as the values do. Leave backward_dtype out.")
    tracks = _current(tensor)._local.requires_grad and torch.is_grad_enabled()
    if watched and not (casts or layout.replicated or layout.partial):
        return wrap(_Sharding.apply(tensor._local, [tensor], layout), layout)
    if tracks and mesh is source.mesh and not source.outside and (casts or {*layout.replicated} - {*source.replicated}):
        return wrap(_Redistributing.apply(tensor._local, [tensor], layout, dtype, backward_dtype), layout)
    return wrap(_own_shard(_cast(tensor, dtype), layout), layout)


def declared_layout(layout: Layout, grad_placements: Placements) -> Layout:
    """The layout that the user gives for the gradient of a shard in `layout`. An average is left to the caller."""
    given = checked(layout.mesh, grad_placements)
    for axis, each in enumerate(given):
        dim = layout.homes.get(axis)
        same = isinstance(each, Shard) and dim is not None and each.dim in (dim, dim - len(layout.shape))
        fits = same or (dim is None and not each.is_shard()) or layout.mesh.shape[axis] == 1
        if not fits or (each.is_partial() and not (each.is_partial("sum") or each.is_partial("avg"))):
            raise ValueError(
                f"The gradient of a shard of {list(to_placements(layout))} cannot be {list(given)}. "
                "Keep each Shard, and give the other axes Replicate(), Partial() or Partial('avg')."
            )
    return layout.with_partial([a for a, each in enumerate(given) if each.is_partial() and a not in layout.homes])


def _cast(tensor: DTensor, dtype: torch.dtype) -> DTensor:
    """Casts each shard as it is, even a term of a sum."""
    return tensor if dtype == tensor.dtype else wrap(tensor._local.to(dtype), tensor._layout)


def _current(tensor: DTensor) -> DTensor:
    if tensor._mirror is not None:
        tensor._mirror.refresh()
    return tensor


def _own_shard(tensor: DTensor, layout: Layout) -> Tensor:
    shard = shard_of(tensor, layout)
    others = [tensor._local] if tensor._reduced is None else [tensor._local, tensor._reduced.shard]
    return shard.clone() if any(shares_storage(shard, other) for other in others) else shard


class _Gathering(torch.autograd.Function):
    """Every rank has the whole gradient, so backward only slices it and sends nothing."""

    @staticmethod
    def forward(ctx: Any, shard: Tensor, boxed: list[DTensor], whole: Layout) -> Tensor:
        ctx.owner, ctx.whole = boxed[0]._layout, whole
        return _own_shard(boxed[0], whole)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return inner_gradient(enter(grad, ctx.whole), ctx.whole, ctx.owner), None, None


class _Redistributing(torch.autograd.Function):
    """Backward sums the replicas' gradients only along the axes where they are not known to be the same."""

    @staticmethod
    def forward(
        ctx: Any, shard: Tensor, boxed: list[DTensor], target: Layout, dtype: torch.dtype, back: torch.dtype | None
    ) -> Tensor:
        ctx.owner, ctx.target, ctx.dtype, ctx.back = boxed[0]._layout, target, shard.dtype, back or shard.dtype
        return _own_shard(_cast(boxed[0], dtype), target)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        grad, layout = known_gradient(grad, ctx.target)
        return inner_gradient(grad.to(ctx.back), layout, ctx.owner).to(ctx.dtype), None, None, None, None


class _Sharding(torch.autograd.Function):
    """Backward gathers the shards' gradients, which sends half as much as summing them with zeros between."""

    @staticmethod
    def forward(ctx: Any, shard: Tensor, boxed: list[DTensor], target: Layout) -> Tensor:
        ctx.owner, ctx.target = boxed[0]._layout, target
        return _own_shard(boxed[0], target)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return inner_gradient(move(grad, ctx.target, ctx.owner), ctx.owner, ctx.owner), None, None


class _LeavingAs(torch.autograd.Function):
    """Gives out a shard whose gradient comes back in the layout `given`, and `count` times too large."""

    @staticmethod
    def forward(ctx: Any, shard: Tensor, owner: Layout, given: Layout, count: int) -> Tensor:
        ctx.owner, ctx.given, ctx.count = owner, given, count
        return shard

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        grad = enter(grad if ctx.count == 1 else grad / ctx.count, ctx.given)
        return inner_gradient(grad, ctx.given, ctx.owner), None, None, None
