"""The gradient norm of a whole model, with every element counted once."""

import math

import torch
from torch import Tensor

from shardwise.tensor.dtensor import DTensor
from shardwise.tensor.layout import Layout
from shardwise.training.state import State


@torch.no_grad()
def clip_grad_norm(state: State, max_norm: float, norm_type: float = 2.0) -> Tensor:
    """Scales the gradients so that the whole model's norm is at most `max_norm`, and gives the norm before that."""
    max_norm, norm_type = float(max_norm), float(norm_type)
    if not (max_norm >= 0 and norm_type > 0):
        raise ValueError(f"max_norm must be at least 0 and norm_type above 0, not {max_norm} and {norm_type}.")
    pieces, counted = [], []
    for turn, (entry, parameter) in enumerate(state.parameters()):
        gradient = parameter.grad
        if isinstance(gradient, DTensor) and gradient._local.numel():
            pieces.append(gradient._local)
            if entry.holders[0] == state.pipeline.index and takes_turn(gradient._layout, turn):
                counted.append(gradient._local)
    total = torch.nn.utils.get_total_norm(counted, norm_type).to(state.device, torch.float64)
    if math.isinf(norm_type):
        state.everyone.all_reduce([total], [total], "max")
    else:
        state.everyone.all_reduce([total.pow_(norm_type)], [total])
        total.pow_(1 / norm_type)
    factor = max_norm / (total.item() + 1e-6)  # as in torch.nn.utils.clip_grad_norm_
    if not factor >= 1:
        for piece in pieces:
            piece.mul_(factor)
    wide = any(entry.is_parameter and entry.dtype == torch.float64 for entry in state.entries)
    return total if wide else total.float()


def takes_turn(layout: Layout, turn: int) -> bool:
    """The ranks that hold the same piece take turns at counting or writing it, which shares out the work."""
    place, replicas = 0, 1
    for axis in layout.replicated:
        place = place * layout.mesh.shape[axis] + layout.coordinate[axis]
        replicas *= layout.mesh.shape[axis]
    return turn % replicas == place
