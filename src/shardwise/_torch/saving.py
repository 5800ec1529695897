"""Private names that tell what autograd is about to save for backward, and who else wants to know."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def active_saving_hooks() -> tuple[Callable[[Tensor], Any], Callable[[Any], Tensor]] | None:
    """The pack and unpack functions of the innermost `saved_tensors_hooks`."""
    return torch._C._autograd._top_saved_tensors_default_hooks(False)


def base_of(tensor: Tensor) -> Tensor:
    """The tensor that `tensor` is a view of, or else itself."""
    base = tensor._base
    return tensor if base is None else base


def write_count(tensor: Tensor) -> int:
    """The number by which autograd notices that a saved tensor was written to."""
    return 0 if tensor.is_inference() else tensor._version
