"""How the tp axis cuts a model's weights, and the sp axis its inputs."""

import fnmatch
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from torch import Tensor, nn

from shardwise.tensor.placements import Placement


def tensor_plan(model: nn.Module, tp_size: int, plan: Mapping[str, Placement] | None) -> dict[str, Placement]:
    """The placement on tp of each parameter that is not replicated."""
    names = [name for name, _ in model.named_parameters(remove_duplicate=False)]
    found = {name: placement for glob, placement in (plan or {}).items() for name in fnmatch.filter(names, glob)}
    if not found:
        raise ValueError("The tp axis has nothing to cut. Give plan= with patterns of parameter names.")
    return found


def sequence_dims(batch: Mapping[str, Any], seq_dims: Mapping[str, int] | None) -> dict[str, int]:
    """The dim that sp cuts, for each entry of the batch that it cuts."""
    if seq_dims is not None:
        return dict(seq_dims)
    return {key: 1 for key, value in batch.items() if isinstance(value, Tensor) and value.ndim == 2}


def attention_method(name: str) -> AbstractContextManager[Any]:
    """Meanwhile, attention over a cut length uses this method."""
    if name != "auto":
        raise ValueError(f"Unknown attention method {name!r}. Use 'auto'.")
    return nullcontext()
