"""Copies from the host to a GPU that do not wait for it."""

from typing import Any

import torch
from torch import Tensor


def uploaded_index(index: tuple[Any, ...], device: torch.device) -> tuple[Any, ...]:
    """Indexing a GPU's tensor with the host's would wait for the GPU."""
    if device.type != "cuda":
        return index
    return tuple(uploaded(each, device) if isinstance(each, Tensor) else each for each in index)


def uploaded(tensor: Tensor, device: torch.device | str) -> Tensor:
    """`tensor.to(device)`. The caller may write to `tensor` at once, since the GPU reads a copy in pinned memory.

    PyTorch's allocator of pinned memory reuses that copy only once the transfer is over.
    """
    if torch.device(device).type != "cuda" or not tensor.is_cpu or tensor.layout != torch.strided:
        return tensor.to(device)
    return torch.empty_like(tensor, device="cpu", pin_memory=True).copy_(tensor).to(device, non_blocking=True)
