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


def product(rows: Tensor, matrix: Tensor, bias: Tensor | None = None) -> Tensor:
    """`rows @ matrix + bias`."""
    if not _takes(rows, matrix, bias):
        return rows.mm(matrix) if bias is None else bias.addmm(rows, matrix)
    padded = _padded(rows)
    result = _kernel(padded, matrix.t(), None if bias is None else bias.contiguous(), "none", [], "")
    return result if padded is rows else result[: len(rows)].clone()


def outer_products(left: Tensor, right: Tensor, total: Tensor | None = None, keep: bool = True) -> Tensor:
    """`left.t() @ right`, in their dtype. It is added to `total`, or without `keep` written there."""
    columns = left.t()
    if _takes(columns, right, None):
        result = _kernel(_padded(left).t(), _padded(right).t(), None, "none", [], "")
        return result if total is None else total.add_(result) if keep else total.copy_(result)
    if total is None:
        total, keep = left.new_empty(left.shape[1], right.shape[1]), False
    return total.addmm_(columns, right, beta=keep)


def _padded(rows: Tensor) -> Tensor:
    """oneDNN spends 4 ms and 0.5 MB on each new shape, so there are only four numbers of rows in each octave."""
    count = rows.shape[0]
    lacking = -count % max(16, 1 << count.bit_length() >> 3)
    return torch.cat([rows, rows.new_zeros(lacking, rows.shape[1])]) if lacking else rows


def _takes(left: Tensor, right: Tensor, bias: Tensor | None) -> bool:
    """The kernel has no derivative and no rule for autocast or `vmap`, and those who count products do not know it."""
    if not (suits(left, left.shape[0], *right.shape) and torch._C._get_mkldnn_enabled()):
        return False
    if torch._C._len_torch_dispatch_stack() or torch.is_autocast_enabled("cpu"):
        return False
    tracks = torch.is_grad_enabled()
    for each in (left, right) if bias is None else (left, right, bias):
        is_ordinary = each.dtype is torch.float32 and torch._C._dispatch_keys(each).raw_repr() in _ORDINARY
        if not is_ordinary or (tracks and each.requires_grad):
            return False
    return left.shape[1] == right.shape[0] and (right.is_contiguous() or right.t().is_contiguous())


def _keys_of_new_tensor(inference: bool) -> int:
    with torch.inference_mode(inference):
        return torch._C._dispatch_keys(torch.empty(0, device="cpu")).raw_repr()


_ORDINARY = (_keys_of_new_tensor(False), _keys_of_new_tensor(True))
"""Unlike those of sparse, batched or lazily negated tensors, and of zeros without storage."""
