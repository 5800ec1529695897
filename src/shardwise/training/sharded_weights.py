"""Weights that rest in pieces on the fsdp axis."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from shardwise.tensor.placements import Placement, Replicate
from shardwise.training.state import Entry, State


def fsdp_placement(entry: Entry, tp_placement: Placement, fsdp_size: int) -> Placement:
    """Where a parameter rests on the fsdp axis."""
    return Replicate()


class ShardedWeights:
    def __init__(self, state: State, compute_dtype: torch.dtype | None, recompute: bool) -> None:
        if compute_dtype is not None or recompute:
            raise NotImplementedError("compute_dtype and recompute")

    def forward(self) -> AbstractContextManager[Any]:
        return nullcontext()

    def step(self) -> AbstractContextManager[Any]:
        return nullcontext()
