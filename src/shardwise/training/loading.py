"""Reads each rank's own slices of a model's weights."""

from collections.abc import Callable, Sequence
from os import PathLike

from torch import Tensor, nn

from shardwise.tensor.layout import Layout
from shardwise.training.state import Entry


def reader(
    model: nn.Module, entries: Sequence[Entry], weights: str | PathLike[str]
) -> Callable[[Entry, Layout | None], Tensor]:
    raise NotImplementedError("weights=")
