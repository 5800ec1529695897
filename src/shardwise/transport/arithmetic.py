"""Reductions in PyTorch ops, for the transports that do not run the C core's kernels. Both give the same results."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

_SIGNED = {torch.uint16: torch.int16, torch.uint32: torch.int32, torch.uint64: torch.int64}
_IN_PLACE = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_COMBINE: dict[str, Callable[..., Tensor]] = {
    "sum": torch.add,
    "avg": torch.add,
    "prod": torch.mul,
    "min": torch.minimum,
    "max": torch.maximum,
    "and": torch.bitwise_and,
    "or": torch.bitwise_or,
    "xor": torch.bitwise_xor,
}


def widened(dtype: torch.dtype) -> torch.dtype:
    """The dtype in which `dtype` is reduced: single precision for the narrow floats."""
    if dtype == torch.complex32:
        return torch.complex64
    return torch.float32 if dtype.is_floating_point and dtype.itemsize < 4 else dtype


def viewed(data: Tensor, dtype: torch.dtype) -> Tensor:
    """Bytes as elements of `dtype`, copied only if they are not aligned."""
    if not data.numel():
        return data.new_empty(0, dtype=dtype)
    return (data.clone() if data.storage_offset() % dtype.itemsize else data).view(dtype)


def reduce(parts: Sequence[Tensor], op: str, scale: float) -> Tensor:
    """A new tensor that holds `scale * op(parts)`, combined in order and rounded once."""
    dtype = parts[0].dtype
    if dtype in _SIGNED:  # PyTorch has no arithmetic for these. Flipping the top bit keeps their order.
        flip = torch.iinfo(_SIGNED[dtype]).min if op in ("min", "max") else 0
        total = reduce([part.view(_SIGNED[dtype]) ^ flip for part in parts], op, 1) ^ flip
        return (total * int(scale)).view(dtype)
    if dtype.is_complex and op in ("sum", "avg"):  # torch.add multiplies by 1 + 0j, which makes NaN of an infinity
        return torch.view_as_complex(reduce([torch.view_as_real(part) for part in parts], op, scale))
    wide = widened(dtype)
    total = parts[0].to(wide, copy=len(parts) == 1)
    for part in parts[1:]:
        total = _COMBINE[op](total, part.to(wide))
    factor = scale / len(parts) if op == "avg" else scale
    if factor != 1:
        total *= factor if wide.is_floating_point or wide.is_complex else int(factor)
    return total.to(dtype)


def reduce_into(out: Tensor, parts: Sequence[Tensor], op: str, scale: float, spare: Tensor | None) -> None:
    """Writes `scale * op(parts)` to `out`, which may be one of them. Any of these may be in the widened dtype.

    `spare` is the first part or the second, and may be overwritten. With it, the usual cases allocate nothing.
    """
    wide = widened(out.dtype)
    rounds_once = out.dtype == wide or (len(parts) == 2 and scale == 1)
    if spare is None or not (out.dtype in _IN_PLACE and rounds_once and all(part.dtype == out.dtype for part in parts)):
        out.copy_(reduce([part.to(wide) for part in parts], op, scale))
        return
    total = parts[0]
    for index, part in enumerate(parts[1:], 2):
        total = _COMBINE[op](total, part, out=out if index == len(parts) else spare)
    if scale != 1:
        out.mul_(scale)
