"""The ways out of a layout: to this rank's piece, to the whole tensor, and to another layout."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from shardwise._torch.tensors import shares_storage
from shardwise.mesh import DeviceMesh
from shardwise.tensor.dtensor import DTensor, wrap
from shardwise.tensor.gradients import enter, inner_gradient, leave
from shardwise.tensor.layout import Layout
from shardwise.tensor.operands import piece_of
from shardwise.tensor.placements import Placement, to_layout

OUTSIDE_PIECE_OF = "_shardwise_piece_of"
"""The attribute by which the empty piece of a rank outside the mesh remembers its tensor, for `from_local`."""


def to_local(tensor: DTensor) -> Tensor:
    piece = leave(_current(tensor)._local, tensor._layout)
    if tensor._layout.outside:
        setattr(piece, OUTSIDE_PIECE_OF, tensor)
    return piece


def full_tensor(tensor: DTensor) -> Tensor:
    layout = _current(tensor)._layout
    whole = Layout(layout.mesh, layout.shape)
    if layout.outside:
        return leave(tensor._local, layout)
    if tensor._local.requires_grad and torch.is_grad_enabled():
        return _Gathering.apply(tensor._local, [tensor], whole)
    return _own_piece(tensor, whole)


def redistribute(tensor: DTensor, mesh: DeviceMesh | None, placements: Sequence[Placement] | None) -> DTensor:
    mesh = tensor.device_mesh if mesh is None else mesh
    if placements is None and isinstance(mesh, DeviceMesh) and mesh is not tensor.device_mesh:
        placements = tensor.placements if mesh.ndim == tensor.device_mesh.ndim else None
    elif placements is None:
        raise ValueError("redistribute needs new placements or another mesh, as in placements=[sw.Replicate()].")
    layout = to_layout(mesh, tensor.shape, placements)
    return tensor if layout.matches(tensor._layout) else wrap(_own_piece(_current(tensor), layout), layout)


def _current(tensor: DTensor) -> DTensor:
    if tensor._mirror is not None:
        tensor._mirror.refresh()
    return tensor


def _own_piece(tensor: DTensor, layout: Layout) -> Tensor:
    piece = piece_of(tensor, layout)
    others = [tensor._local] if tensor._reduced is None else [tensor._local, tensor._reduced.piece]
    return piece.clone() if any(shares_storage(piece, other) for other in others) else piece


class _Gathering(torch.autograd.Function):
    """Every rank has the whole gradient, so backward only cuts it and sends nothing."""

    @staticmethod
    def forward(ctx: Any, piece: Tensor, boxed: list[DTensor], whole: Layout) -> Tensor:
        ctx.owner, ctx.whole = boxed[0]._layout, whole
        return _own_piece(boxed[0], whole)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return inner_gradient(enter(grad, ctx.whole), ctx.whole, ctx.owner), None, None
