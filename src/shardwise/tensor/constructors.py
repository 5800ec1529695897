"""Makes sharded tensors out of plain ones: from the whole, or from the shards."""

import json
from collections.abc import Sequence

import torch
from torch import Tensor

from shardwise import collectives
from shardwise._torch.tensors import distrust_version, never_compiled
from shardwise.mesh import DeviceMesh
from shardwise.tensor.dtensor import DTensor, implements, wrap
from shardwise.tensor.dtensor_methods import OUTSIDE_SHARD_OF
from shardwise.tensor.grad_reduction import tracked
from shardwise.tensor.gradients import enter
from shardwise.tensor.layout import Layout
from shardwise.tensor.operands import shard_of
from shardwise.tensor.placements import Placement, Placements, Shard, checked, shards_by_dim, to_layout
from shardwise.tensor.redistribute import move
from shardwise.tensor.sharding import Factor


@never_compiled
def distribute_tensor(
    tensor: Tensor, device_mesh: DeviceMesh, placements: Placements = None, *, src_data_rank: int | None = 0
) -> DTensor:
    """Shards a whole tensor over `device_mesh`, with one placement for each mesh axis. The default is replicated.

    The values are those of the mesh's `src_data_rank`-th rank. With None, each rank shards its own tensor.
    The shards are copies. A leaf gives a new leaf that has its own gradient; a computed tensor stays connected.
    """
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
def from_local(local: Tensor, device_mesh: DeviceMesh, placements: Placements = None) -> DTensor:
    if not isinstance(local, Tensor) or isinstance(local, DTensor):
        raise TypeError(f"from_local takes this rank's shard as a plain tensor, not {type(local).__name__}.")
    placements = checked(device_mesh, placements)
    origin = getattr(local, OUTSIDE_SHARD_OF, None)
    if origin is not None and device_mesh._coordinate is None:
        return wrap(origin._local, to_layout(device_mesh, origin.shape, placements))
    if device_mesh._coordinate is None and local.shape == (0,):  # it stands for no shard, of any number of dims
        dims = [each.dim for each in placements if isinstance(each, Shard)]
        local = local.view([0] * max([1, *(dim + 1 if dim >= 0 else -dim for dim in dims)]))
    layout = learned_layout(local, device_mesh, placements)
    if layout.partial:
        distrust_version(local)  # the caller may write to it on some ranks only, so its sum must not be cached
    if layout.outside:
        return wrap(enter(local, layout).new_empty(layout.local_shape).requires_grad_(local.requires_grad), layout)
    tracks = local.requires_grad and torch.is_grad_enabled()
    return wrap(enter(local, layout).view_as(local) if tracks else local.detach(), layout)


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
        if not layout.outside and layout.local_shape != local.shape:
            raise ValueError(
                f"The placements give this rank a shard of {layout.local_shape}, not {tuple(local.shape)}."
            )
        return layout

    places = mesh._along(tuple(range(mesh.ndim)), (0,) * mesh.ndim)
    shapes = dict(zip(places, _all_shapes(local, mesh, placements), strict=True))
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
    return layout


def _all_shapes(local: Tensor, mesh: DeviceMesh, placements: Sequence[Placement]) -> list[list[int]]:
    if mesh._coordinate is None:  # nobody can be asked, so the shards are taken to be like this one
        return [list(local.shape)] * mesh.size()
    group = mesh._group(tuple(range(mesh.ndim)))
    note = (str(local.dtype), local.ndim, repr(placements))
    return [json.loads(each) for each in group.exchange(json.dumps(local.shape).encode(), "sizes", note)]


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
