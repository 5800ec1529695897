"""Mixed precision: weights and their gradients keep their dtype, and the model computes with converted copies."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from shardwise.pipelining.pipe import Pipe
from shardwise.training.state import TensorInfo

_HALF_DTYPES = (torch.bfloat16, torch.float16)


def check_dtype(dtype: Any) -> None:
    if dtype not in (None, *_HALF_DTYPES, torch.float32, torch.float64):
        raise ValueError(f"compute_dtype must be a floating dtype, such as torch.bfloat16, not {dtype!r}.")


def is_cast(model: nn.Module, info: TensorInfo, dtype: torch.dtype | None) -> bool:
    """A trace names its weights' dtypes, and a batch norm's must match its statistics. Autocast serves both."""
    if dtype in (None, info.dtype) or not info.is_parameter or not info.dtype.is_floating_point:
        return False
    return not isinstance(model, Pipe) and not any(hasattr(owner, "running_mean") for owner, _ in info.slots)


def autocast(device: torch.device, dtype: torch.dtype | None) -> AbstractContextManager[Any]:
    """Casts what meets the weights, such as float inputs and buffers, and keeps losses in float32."""
    return torch.autocast(device.type, dtype) if dtype in _HALF_DTYPES else nullcontext()


def without_autocast(device: torch.device) -> AbstractContextManager[Any]:
    """The caller's autocast is for a step's forwards. In backward it would also round what they kept out of it."""
    return torch.autocast(device.type, enabled=False) if torch.is_autocast_enabled(device.type) else nullcontext()


def casting_input(forward: Callable[..., Any], dtype: torch.dtype | None) -> Callable[..., Any]:
    """For a layer whose weights are cast. Autocast leaves out some ops, such as the norms on a CPU."""

    def call(*args: Any, **kwargs: Any) -> Any:
        if args and isinstance(args[0], Tensor) and args[0].is_floating_point() and args[0].dtype != dtype:
            args = args[0].to(dtype), *args[1:]
        return forward(*args, **kwargs)

    return call
