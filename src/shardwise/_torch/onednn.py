"""Large float32 products by oneDNN, which PyTorch ships but does not use for them.

PyTorch's own go to MKL, which runs at half that speed on AMD's processors with AVX-512. The two differ only in the
order of their sums. Nothing is timed to choose between them, so that a run repeats bit for bit.
"""

from typing import Any

import torch
from torch import Tensor

IS_QUICKER = (
    torch.backends.mkl.is_available()
    and torch.backends.mkldnn.is_available()
    and torch.backends.cpu.get_cpu_capability() == "AVX512"
    and str(torch.cpu.get_capabilities().get("cpu_name")).startswith("AMD")
)
_SMALLEST_PRODUCT = 1 << 22  # multiplications; a smaller one gains less than the call costs
_SHORTEST_SIDE = 16
_LARGEST_SHUFFLE = 1 << 24  # elements; beyond that, memory sets the pace
_kernel: Any = torch.ops.mkldnn._linear_pointwise.default if torch.backends.mkldnn.is_available() else None


def suits(left: Tensor, rows: int, inner: int, columns: int) -> bool:
    """Whether a product of that size is worth it, with operands of the dtype and on the device of `left`."""
    return (
        rows * inner * columns >= _SMALLEST_PRODUCT
        and IS_QUICKER
        and min(rows, inner, columns) >= _SHORTEST_SIDE
        and left.dtype is torch.float32
        and left.is_cpu
    )


def linear(rows: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`rows @ weight.t() + bias`."""
    (count, width), (outputs, inputs) = rows.shape, weight.shape
    fits = width == inputs and weight.stride() in ((inputs, 1), (1, outputs)) and suits(rows, count, width, outputs)
    if not (fits and (_takes(rows, weight) if bias is None else _takes(rows, weight, bias))):
        return torch.nn.functional.linear(rows, weight, bias)
    padded = _padded(rows, count, width)
    result = _kernel(padded, weight, None if bias is None else bias.contiguous(), "none", [], "")
    return result if padded is rows else result.narrow_copy(0, 0, count)


def add_product(total: Tensor, rows: Tensor, matrix: Tensor) -> None:
    """Adds `rows @ matrix` to `total`, which may have a wider dtype."""
    if total.dtype == rows.dtype and not suits(rows, rows.shape[0], *matrix.shape):
        total.addmm_(rows, matrix)
    else:
        total.add_(linear(rows, matrix.t()))


def outer_products(left: Tensor, right: Tensor, total: Tensor | None = None, keep: bool = True) -> Tensor:
    """`left.t() @ right`, in their dtype. It is added to `total`, or without `keep` written there."""
    (count, height), (rows, width) = left.shape, right.shape
    if count == rows and suits(left, height, count, width) and _takes(left, right):
        columns = _transposed(_padded(left, count, height))
        result = _kernel(columns, _padded(right, count, width).contiguous().t(), None, "none", [], "")
        return result if total is None else total.add_(result) if keep else total.copy_(result)
    if total is None:
        total, keep = left.new_empty(height, width), False
    return total.addmm_(left.t(), right, beta=keep)


def _padded(rows: Tensor, count: int, width: int) -> Tensor:
    """oneDNN spends 4 ms and 0.5 MB on each new shape, so there are only four numbers of rows in each octave."""
    lacking = -count % max(16, 1 << count.bit_length() >> 3)
    return torch.cat([rows, rows.new_zeros(lacking, width)]) if lacking else rows


def _transposed(matrix: Tensor) -> Tensor:
    """The kernel would make this copy itself. A shuffle of one pixel's channels is up to four times as fast."""
    (rows, columns), size = matrix.shape, matrix.numel()
    if size > _LARGEST_SHUFFLE or not matrix.is_contiguous():
        return matrix.t()
    return torch.channel_shuffle(matrix.as_strided((1, size, 1, 1), (size, 1, size, size)), rows).view(columns, rows)


def _takes(*operands: Tensor) -> bool:
    """The kernel has no derivative and no rule for autocast or `vmap`, and those who count products do not know it."""
    if not torch._C._get_mkldnn_enabled() or torch._C._len_torch_dispatch_stack() or torch.is_autocast_enabled("cpu"):
        return False
    tracks = torch.is_grad_enabled()
    for each in operands:
        is_ordinary = each.dtype is torch.float32 and torch._C._dispatch_keys(each).raw_repr() in _ORDINARY
        if not is_ordinary or (tracks and each.requires_grad):
            return False
    return True


def _keys_of_new_tensor(inference: bool) -> int:
    with torch.inference_mode(inference):
        return torch._C._dispatch_keys(torch.empty(0, device="cpu")).raw_repr()


_ORDINARY = (_keys_of_new_tensor(False), _keys_of_new_tensor(True))
"""Unlike those of sparse, batched or lazily negated tensors, and of zeros without storage."""
