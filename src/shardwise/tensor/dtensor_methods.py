"""The bodies of `DTensor.to_local`, `full_tensor` and `redistribute`."""

from typing import Any

import torch
from torch import Tensor

from shardwise._torch.tensors import shares_storage
from shardwise.mesh import DeviceMesh
from shardwise.tensor.dtensor import DTensor, implements, wrap
from shardwise.tensor.gradients import enter, inner_gradient, leave
from shardwise.tensor.layout import Layout
from shardwise.tensor.operands import shard_of
from shardwise.tensor.placements import Placements, to_layout

OUTSIDE_SHARD_OF = "_shardwise_shard_of"
"""The attribute by which the empty shard of a rank outside the mesh remembers its tensor, for `from_local`."""


@implements
def to_local(tensor: DTensor) -> Tensor:
    shard = leave(_current(tensor)._local, tensor._layout)
    if tensor._layout.outside:
        setattr(shard, OUTSIDE_SHARD_OF, tensor)
    return shard


@implements
def full_tensor(tensor: DTensor) -> Tensor:
    layout = _current(tensor)._layout
    whole = Layout(layout.mesh, layout.shape)
    if layout.outside:
        return leave(tensor._local, layout)
    if tensor._local.requires_grad and torch.is_grad_enabled():
        return _Gathering.apply(tensor._local, [tensor], whole)
    return _own_shard(tensor, whole)


@implements
def redistribute(tensor: DTensor, device_mesh: DeviceMesh | None = None, placements: Placements = None) -> DTensor:
    mesh = tensor.device_mesh if device_mesh is None else device_mesh
    if placements is None and isinstance(mesh, DeviceMesh) and mesh is not tensor.device_mesh:
        placements = tensor.placements if mesh.ndim == tensor.device_mesh.ndim else None
    elif placements is None:
        raise ValueError("redistribute needs new placements or another mesh, as in placements=[sw.Replicate()].")
    layout = to_layout(mesh, tensor.shape, placements)
    return tensor if layout.matches(tensor._layout) else wrap(_own_shard(_current(tensor), layout), layout)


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
