"""Makes sharded tensors out of plain ones: from the whole, or from the shards."""

import json
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from shardwise import collectives
from shardwise._torch.tensors import distrust_version, never_compiled
from shardwise.mesh import DeviceMesh, UsageError, given_or_entered
from shardwise.tensor.dtensor import DTensor, implements, wrap
from shardwise.tensor.dtensor_methods import OUTSIDE_SHARD_OF, declared_layout
from shardwise.tensor.grad_reduction import tracked
from shardwise.tensor.gradients import enter, known_gradient, leave
from shardwise.tensor.layout import Layout
from shardwise.tensor.operands import shard_of
from shardwise.tensor.placements import Placement, Placements, Shard, checked, shards_by_dim, to_layout
from shardwise.tensor.redistribute import move
from shardwise.tensor.reduce_ops import as_sums, averaged_over, with_reduce_ops
from shardwise.tensor.sharding import Factor


class _NoShardError(TypeError, RuntimeError):
    """Code written for PyTorch expects a RuntimeError."""


@never_compiled
def distribute_tensor(
    tensor: Tensor,
    device_mesh: DeviceMesh | None = None,
    placements: Placements = None,
    *,
    src_data_rank: int | None = 0,
) -> DTensor:
    """Shards a whole tensor over `device_mesh`, with one placement for each mesh axis. The default is replicated.

    The values are those of the mesh's `src_data_rank`-th rank. With None, each rank shards its own tensor.
    The shards are copies. A leaf gives a new leaf that has its own gradient; a computed tensor stays connected.
    """
    device_mesh = given_or_entered(device_mesh)
    if isinstance(tensor, DTensor):
        return tensor.redistribute(device_mesh, checked(device_mesh, placements))
    if not isinstance(tensor, Tensor):
        raise TypeError(f"distribute_tensor takes a tensor, not {type(tensor).__name__}. Use torch.as_tensor first.")
    layout = to_layout(device_mesh, tensor.shape, placements)
    if src_data_rank is not None and not 0 <= src_data_rank < device_mesh.size():
        raise ValueError(f"src_data_rank counts within the mesh, from 0 to {device_mesh.size() - 1}: {src_data_rank}.")
    if not tensor.is_meta:
        tensor = tensor if tensor.device.type == device_mesh.device_type else _to_mesh(tensor, device_mesh)
    if src_data_rank is None or tensor.is_meta or layout.outside:
        shard = shard_of(tensor.detach(), layout).clone(memory_format=torch.contiguous_format)
    else:
        shard = _scattered(tensor.detach(), layout, src_data_rank)
    if tensor.is_leaf or not torch.is_grad_enabled():
        return tracked(wrap(shard.requires_grad_(tensor.requires_grad), layout))
    connected = shard_of(tensor, layout).clone(memory_format=torch.contiguous_format)
    connected.data.copy_(shard)
    return wrap(connected, layout)


def _to_mesh(tensor: Tensor, mesh: DeviceMesh) -> Tensor:
    if tensor.is_leaf:
        return tensor.detach().to(mesh.device_type).requires_grad_(tensor.requires_grad)
    return tensor.to(mesh.device_type)


def _scattered(tensor: Tensor, layout: Layout, source: int) -> Tensor:
    mesh = layout.mesh
    if layout.is_whole:
        return collectives.broadcast(tensor.contiguous(), source, group=mesh._group(tuple(range(mesh.ndim))))
    holder = Layout(DeviceMesh(mesh.device_type, [mesh._ranks[source]]), tensor.shape)
    return move(tensor.to("meta") if holder.outside else tensor, holder, layout)


@implements
def from_local(
    local: Tensor | None = None,
    device_mesh: DeviceMesh | None = None,
    placements: Placements = None,
    *,
    run_check: bool = False,
    shape: Sequence[int] | None = None,
    stride: Sequence[int] | None = None,
    grad_placements: Placements = None,
    local_tensor: Tensor | None = None,
) -> DTensor:
    if local is not None and local_tensor is not None:
        raise TypeError("local and local_tensor are two names for the shard. Give it once.")
    local = local_tensor if local is None else local
    if not isinstance(local, Tensor) or isinstance(local, DTensor):
        raise _NoShardError(f"from_local takes this rank's shard as a plain tensor, not {type(local).__name__}.")
    if (shape is None) != (stride is None):
        raise UsageError("from_local takes the whole tensor's shape and stride together. Give both, or neither.")
    device_mesh = given_or_entered(device_mesh)
    given = checked(device_mesh, placements)
    placements = as_sums(given)
    if local.device.type not in (device_mesh.device_type, "meta"):
        local = local.to(device_mesh.device_type)
    origin = getattr(local, OUTSIDE_SHARD_OF, None)
    if origin is not None and device_mesh._coordinate is None:
        return wrap(origin._local, to_layout(device_mesh, origin.shape, placements))
    if device_mesh._coordinate is None and local.shape == (0,):  # it stands for no shard, of any number of dims
        dims = [each.dim for each in placements if isinstance(each, Shard)]
        local = local.view([0] * max([1, *(dim + 1 if dim >= 0 else -dim for dim in dims)]))
    if run_check and device_mesh._coordinate is not None:
        local = _agreed(local, device_mesh, placements)
    if shape is None or stride is None:
        layout = learned_layout(local, device_mesh, placements)
    else:
        layout = to_layout(device_mesh, shape, placements).like(torch.empty_strided(shape, stride, device="meta"))
        if not local.numel() and 0 in layout.local_shape:  # torch.tensor([]) often stands for an empty shard
            local = local.reshape(layout.local_shape)
        _check_shard(local, layout)
    if layout.partial and given == placements:
        distrust_version(local)  # the caller may write to it on some ranks only, so its sum must not be cached
    if layout.outside:
        shard = enter(local, layout).new_empty(layout.local_shape).requires_grad_(local.requires_grad)
    elif not (local.requires_grad and torch.is_grad_enabled()):
        shard = local.detach()
    elif grad_placements is None:
        shard = enter(local, layout).view_as(local)
    else:
        wanted = declared_layout(layout, grad_placements)
        shard = _EnteringAs.apply(local, layout, wanted, averaged_over(device_mesh.shape, grad_placements))
    return with_reduce_ops(wrap(shard, layout), given)


class _EnteringAs(torch.autograd.Function):
    """Takes in a shard whose gradient goes back in the layout `wanted`, and `count` times as large."""

    @staticmethod
    def forward(ctx: Any, local: Tensor, owner: Layout, wanted: Layout, count: int) -> Tensor:
        ctx.owner, ctx.wanted, ctx.count = owner, wanted, count
        return local

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        grad = leave(move(*known_gradient(grad, ctx.owner), ctx.wanted), ctx.wanted)
        return grad if ctx.count == 1 else grad * ctx.count, None, None, None


def _agreed(local: Tensor, mesh: DeviceMesh, placements: Sequence[Placement]) -> Tensor:
    """`local` with the values of its first replica, once the ranks have seen that their shards are of one kind."""
    sharded = shards_by_dim(placements, local.ndim)
    lengths = ["*" if dim in sharded else length for dim, length in enumerate(local.shape)]
    own = f"{local.dtype}{lengths}, requires_grad={local.requires_grad}"
    kinds = collectives.all_gather_object(own, group=mesh._group(tuple(range(mesh.ndim))))
    if len(set(kinds)) > 1:
        raise ValueError(f"The ranks' shards are of different kinds: {kinds}. Only sharded dims may differ.")
    axes = tuple(axis for axis, each in enumerate(placements) if each.is_replicate())
    if axes and not local.is_meta:
        local = local.clone(memory_format=torch.contiguous_format)
        collectives.broadcast(local.detach(), group=mesh._group(axes), out=local.detach())
    return local


def _check_shard(local: Tensor, layout: Layout) -> None:
    if not layout.outside and layout.local_shape != local.shape:
        raise ValueError(f"The placements give this rank a shard of {layout.local_shape}, not {tuple(local.shape)}.")


def _memory_order(local: Tensor) -> list[int] | None:
    """The dims from the outermost in memory to the innermost, or None if that is their own order or is not known."""
    if local.layout != torch.strided or local.is_contiguous() or 0 in local.stride():
        return None
    return sorted(range(local.ndim), key=lambda dim: -local.stride()[dim])


def _in_order(layout: Layout, order: list[int] | None) -> Layout:
    return layout if order is None else layout.like(torch.empty_permuted(layout.shape, order, device="meta"))


def learned_layout(local: Tensor, mesh: DeviceMesh, placements: Placements) -> Layout:
    """The layout in which this rank's shard is `local`. The ranks are asked only for lengths that are left open."""
    placements = checked(mesh, placements)
    by_dim = shards_by_dim(placements, local.ndim)
    shape = list(local.shape)
    open_dims = {dim: shards for dim, shards in by_dim.items() if any(shard.sizes is None for _, shard in shards)}
    for dim, shards in by_dim.items():
        first = shards[0][1]
        if first.sizes is not None:
            shape[dim] = first.blocks * first.unit * sum(first.sizes)
    if not open_dims:
        layout = to_layout(mesh, shape, placements)
        _check_shard(local, layout)
        # All ranks must plan with the same strides, and only replicas know each other's without asking.
        return _in_order(layout, _memory_order(local) if layout.is_whole else None)

    places = mesh._along(tuple(range(mesh.ndim)), (0,) * mesh.ndim)
    answers = _shapes_and_orders(local, mesh, placements)
    shapes = {place: shape for place, (shape, _) in zip(places, answers, strict=True)}
    rest = [
        each if not isinstance(each, Shard) or each.dim % local.ndim not in open_dims else None for each in placements
    ]
    learned = {dim: _learned_factor(dim, shards, mesh, shapes) for dim, shards in open_dims.items()}
    for dim, factor in learned.items():
        shape[dim] = factor.length * open_dims[dim][0][1].blocks
    layout = to_layout(mesh, shape, [each or Placement() for each in rest])
    for dim, factor in learned.items():
        layout = layout.with_sharding(dim, (factor,))
    for place, found in shapes.items():
        if [sum(stop - start for start, stop in spans) for spans in layout.spans(place)] != found:
            listed = ", ".join(f"rank {mesh._rank_at(place)}: {found}" for place, found in shapes.items())
            raise ValueError(
                f"The shards do not make one tensor with {list(placements)} ({listed}). Only sharded dims may differ."
            )
    return _in_order(layout, next((order for _, order in answers if order is not None), None))


def _shapes_and_orders(local: Tensor, mesh: DeviceMesh, placements: Sequence[Placement]) -> list[Any]:
    own = [list(local.shape), _memory_order(local)]
    if mesh._coordinate is None:  # nobody can be asked, so the shards are taken to be like this one
        return [own] * mesh.size()
    group = mesh._group(tuple(range(mesh.ndim)))
    note = (str(local.dtype), local.ndim, repr(placements))
    return [json.loads(each) for each in group.exchange(json.dumps(own).encode(), "sizes", note)]


def _learned_factor(
    dim: int, shards: list[tuple[int, Shard]], mesh: DeviceMesh, shapes: dict[tuple[int, ...], list[int]]
) -> Factor:
    blocks = shards[0][1].blocks
    if any(shard.blocks != blocks for _, shard in shards):
        raise ValueError(f"Dim {dim} has Shards of different blocks, so its lengths are unknown. Give the sizes.")
    axes = tuple(axis for axis, _ in shards)
    lengths = [shapes[place][dim] for place in mesh._along(axes, (0,) * mesh.ndim)]
    if any(length % (blocks * shards[-1][1].unit) for length in lengths):
        raise ValueError(f"Shards of lengths {lengths} are not whole steps of {shards[-1][1]}. Change blocks or unit.")
    return Factor(sum(lengths) // blocks, axes, tuple(length // blocks for length in lengths))
