"""What CUDA's autocast does to an op, for the rules that build it from other ops and so never call it."""

import torch
from torch import Tensor


def _is_cast(tensor: Tensor) -> bool:
    return torch.is_autocast_enabled("cuda") and tensor.is_cuda and tensor.is_floating_point() and tensor.itemsize < 8


def in_float32(tensor: Tensor) -> torch.dtype:
    """The dtype of an op on the list of those that run in float32, such as `softmax`, `sum` and the norms."""
    return torch.float32 if _is_cast(tensor) else tensor.dtype


def in_low_precision(tensor: Tensor) -> torch.dtype:
    """The dtype of an op on the list of products."""
    return torch.get_autocast_dtype("cuda") if _is_cast(tensor) else tensor.dtype


def promoted(first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
    """The operands of an op on the list of those that run in the wider of their dtypes."""
    mixed = first.dtype != second.dtype and _is_cast(first) and _is_cast(second)
    return (first.float(), second.float()) if mixed else (first, second)
