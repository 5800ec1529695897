"""The gradient norm of a whole model, with every element counted once."""

import math
from collections.abc import Collection
from contextlib import AbstractContextManager

import torch
from torch import Tensor

from shardwise import collectives
from shardwise._torch.tensors import scale_all
from shardwise.tensor.dtensor import DTensor
from shardwise.tensor.grad_reduction import as_one_backward
from shardwise.tensor.layout import Layout
from shardwise.training.state import State


@torch.no_grad()
def clip_grad_norm(state: State, max_norm: float, norm_type: float = 2.0, error_if_nonfinite: bool = False) -> Tensor:
    """Scales the gradients so that the whole model's norm is at most `max_norm`, and gives the norm before that."""
    max_norm, norm_type = float(max_norm), float(norm_type)
    if not (max_norm >= 0 and norm_type > 0):
        raise ValueError(f"max_norm must be at least 0 and norm_type above 0, not {max_norm} and {norm_type}.")
    state.refresh()
    shards, counted = [], []
    for turn, (info, parameter) in enumerate(state.parameters()):
        gradient = parameter.grad
        if isinstance(gradient, DTensor) and gradient._local.numel():
            shards.append(gradient._local)
            if info.holders[0] == state.pipeline.index and takes_turn(gradient._layout, turn):
                counted.append(gradient._local)
        elif gradient is not None and not isinstance(gradient, DTensor):  # of a model round the one on the mesh
            shards.append(gradient)
            if info.holders[0] == state.pipeline.index and state.compute.index == 0:
                counted.append(gradient)
    total = torch.zeros((), dtype=torch.float64, device=state.device)
    if counted:
        total.copy_(torch.nn.utils.get_total_norm(counted, norm_type))
    if math.isinf(norm_type):
        state.everyone.all_reduce([total], [total], "max")
    else:
        state.everyone.all_reduce([total.pow_(norm_type)], [total])
        total.pow_(1 / norm_type)
    if error_if_nonfinite and not total.isfinite():
        raise RuntimeError(f"The gradients' norm is non-finite ({total.item()}), so they cannot be clipped.")
    factor = (max_norm / (total + 1e-6)).clamp_(max=1)  # as in torch.nn.utils.clip_grad_norm_
    if not (factor.is_cpu and factor == 1):  # asking would stall a GPU
        scale_all(shards, factor)
    wide = any(info.is_parameter and info.dtype == torch.float64 for info in state.infos)
    return total if wide else total.float()


def takes_turn(layout: Layout, turn: int) -> bool:
    """The ranks that hold the same shard take turns at counting or writing it, which shares out the work."""
    place, replicas = 0, 1
    for axis in layout.replicated:
        place = place * layout.mesh.shape[axis] + layout.coordinate[axis]
        replicas *= layout.mesh.shape[axis]
    return turn % replicas == place


def tied_with_gradients(state: State) -> list[str]:
    """The names of the tied parameters that this rank's stages reached."""
    tied = (info for info in state.infos if len(info.holders) > 1 and info.is_parameter and info.held)
    return [info.names[0] for info in tied if getattr(*info.slots[0]).grad is not None]


@torch.no_grad()
def sum_tied(state: State, reached: Collection[str]) -> None:
    """`reached` names those that any rank reached. The others keep no gradient, as on one device."""
    shards: dict[tuple[int, ...], list[torch.Tensor]] = {}
    for info, parameter in state.parameters():
        if info.names[0] in reached:
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
            shards.setdefault(info.holders, []).append(parameter.grad._local)
    for holders, gradients in sorted(shards.items()):  # in one order, since the sets of holders overlap
        collectives.all_reduce(gradients, group=[state.pipeline.ranks[place] for place in holders], out=gradients)


def earlier_gradients_aside(state: State) -> AbstractContextManager[None]:
    """Meanwhile `.grad` holds only this step's. The parameters' hooks run at the end, unless the step fails."""
    return as_one_backward(parameter for _, parameter in state.parameters())
