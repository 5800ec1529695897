"""Dropout as one Triton kernel, with the bits of `rng.py`. Only this module imports Triton."""

import struct

import torch
import triton
import triton.language as tl
from torch import Tensor

_BLOCK = 1024


def dropped(x: Tensor | None, out: Tensor, starts: Tensor, length: int, key: int, below: int, factor: float) -> Tensor:
    """Fills `out` with `x`, or else ones, times `factor`, or times 0 where an element's hash is less than `below`.

    Both are contiguous, and their r-th run of `length` elements has the global indices from `starts[r]` on.
    """
    if out.numel():
        (factor_bits,) = struct.unpack("q", struct.pack("d", factor))  # Triton would round a float to 32 bits
        numbers = (out.numel(), length, key & 0xFFFFFFFF, key >> 32 & 0xFFFFFFFF, below, factor_bits)
        with torch.cuda.device_of(out):
            grid = (triton.cdiv(out.numel(), _BLOCK),)
            kernel[grid](x, out, starts, *numbers, ONE_RUN=len(starts) == 1, BLOCK=_BLOCK)
    return out


@triton.jit
def _mix(x):  # type: ignore[no-untyped-def]
    x = (x ^ (x >> 16)) * 0x21F0AAAD
    x = (x ^ (x >> 15)) * 0x735A2D97
    return x ^ (x >> 15)


@triton.jit
def _rounded_to_bfloat16(x):  # type: ignore[no-untyped-def]
    """To nearest even, in integers, so that Triton's interpreter gives what a GPU does. Its own cast truncates."""
    bits = x.to(tl.uint32, bitcast=True)
    rounded = tl.where(x == x, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16, 0x7FC0)
    return rounded.to(tl.uint16).to(tl.bfloat16, bitcast=True)


@triton.jit(do_not_specialize=["length", "key_low", "key_high", "below", "factor_bits"])
def kernel(  # type: ignore[no-untyped-def]
    x,
    out,
    starts,
    count: tl.int64,
    length: tl.int64,
    key_low: tl.int64,
    key_high: tl.int64,
    below: tl.int64,
    factor_bits: tl.int64,
    ONE_RUN: tl.constexpr,
    BLOCK: tl.constexpr,
):
    places = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside = places < count
    if ONE_RUN:  # which spares the division
        index = tl.load(starts) + places
    else:
        run = places // length
        index = tl.load(starts + run, inside, 0) + (places - run * length)
    salt = (key_high + (index >> 32) * 0x61C88647).to(tl.uint32)
    bits = _mix(_mix((index + key_low).to(tl.uint32)) ^ salt)

    factor = tl.cast(factor_bits, tl.int64).to(tl.float64, bitcast=True)
    if out.dtype.element_ty != tl.float64:
        factor = factor.to(tl.float32)
    values = tl.where(bits.to(tl.int64) < below, tl.zeros([BLOCK], factor.dtype), factor)
    if x is not None:
        values *= tl.load(x + places, inside).to(factor.dtype)
    if out.dtype.element_ty == tl.bfloat16:
        values = _rounded_to_bfloat16(values)
    tl.store(out + places, values.to(out.dtype.element_ty), inside)
