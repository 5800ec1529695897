"""Gives a model's weights back whole."""

from os import PathLike
from typing import Any

import torch
from torch import Tensor

from shardwise.tensor.dtensor import DTensor
from shardwise.training.state import Entry, State


@torch.no_grad()
def full_state_dict(state: State) -> dict[str, Tensor]:
    """Plain CPU tensors under the original names, on every rank."""
    found: dict[str, Tensor] = {}
    for entry in state.entries:
        if entry.saved:
            found |= dict.fromkeys(entry.names, _whole(state, entry))
    return found


def save_pretrained(state: State, folder: str | PathLike[str], **kwargs: Any) -> None:
    """Writes a folder that `from_pretrained` opens."""
    weights = full_state_dict(state)
    if state.everyone.index == 0:
        type(state.model).save_pretrained(state.model, folder, state_dict=weights, **kwargs)  # type: ignore[attr-defined]
    state.everyone.barrier("save_pretrained")


def _whole(state: State, entry: Entry) -> Tensor:
    whole = torch.empty(entry.shape, dtype=entry.dtype, device=state.device)
    if entry.holders[0] == state.pipeline.index:
        tensor = entry.tensor
        assert tensor is not None
        whole.copy_(tensor.full_tensor() if isinstance(tensor, DTensor) else tensor)
    state.pipeline.broadcast([whole], entry.holders[0])
    return whole.cpu()
