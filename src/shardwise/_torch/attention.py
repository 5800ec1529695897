"""The fused attention kernels that also give each row's log-sum-exp, and take it back in backward.

Operands are (batch, heads, tokens, width), with a last stride of 1. A `bias` is added to the scores.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.backends import cuda
from torch.nn import functional

_aten = torch.ops.aten
_ALIGNMENT = 16  # bytes, of every row that a CUDA kernel loads
_WIDEST_FLASH = 192  # beyond this, some GPUs have the forward kernel but not the backward one


class Kernel(NamedTuple):
    forward: Callable[..., tuple[Tensor, Tensor]]
    """`(query, key, value, bias, causal, scale)` gives the output and the log-sum-exp."""
    backward: Callable[..., tuple[Tensor, ...]]
    """`(grad, query, key, value, bias, output, log_total, causal, scale)` gives the three gradients."""


def kernel_for(query: Tensor, key: Tensor, value: Tensor, biased: bool, causal: bool) -> Kernel | None:
    """With `causal`, the first query sees the first key alone."""
    if query.ndim != 4 or query.shape[-1] != value.shape[-1] or query.stride(-1) != 1:
        return None
    if not query.is_cuda:
        return _CPU if query.is_cpu else None
    if not all(map(_is_aligned, (query, key, value))):
        return None
    # The flash kernel aligns a causal mask with the last key, not the first.
    flash_fits = not biased and query.shape[-1] <= _WIDEST_FLASH and not (causal and query.shape[2] != key.shape[2])
    if flash_fits and cuda.can_use_flash_attention(cuda.SDPAParams(query, key, value, None, 0.0, causal, True)):
        return _FLASH
    heads = query[:, : key.shape[1]]  # it gets a copy of the keys for each query head
    usable = cuda.can_use_efficient_attention(cuda.SDPAParams(heads, key, value, None, 0.0, causal, False))
    return _EFFICIENT if usable else None


def _is_aligned(x: Tensor) -> bool:
    steps = (x.storage_offset(), x.shape[-1], *x.stride()[:-1])
    return not any(int(step) * x.itemsize % _ALIGNMENT for step in steps)


def _cpu_forward(
    query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, causal: bool, scale: float
) -> tuple[Tensor, Tensor]:
    op = _aten._scaled_dot_product_flash_attention_for_cpu.default
    return op(query, key, value, 0.0, causal, attn_mask=bias, scale=scale)


def _cpu_backward(grad: Tensor, *operands: Tensor, causal: bool, scale: float) -> tuple[Tensor, ...]:
    query, key, value, bias, output, log_total = operands
    op = _aten._scaled_dot_product_flash_attention_for_cpu_backward.default
    return op(grad.contiguous(), query, key, value, output, log_total, 0.0, causal, attn_mask=bias, scale=scale)


def _flash_forward(
    query: Tensor, key: Tensor, value: Tensor, bias: None, causal: bool, scale: float
) -> tuple[Tensor, Tensor]:
    return _aten._scaled_dot_product_flash_attention.default(query, key, value, 0.0, causal, scale=scale)[:2]


def _flash_backward(grad: Tensor, *operands: Tensor, causal: bool, scale: float) -> tuple[Tensor, ...]:
    query, key, value, _, output, log_total = operands
    lengths = (None, None, query.shape[2], key.shape[2])
    seeds = (query.new_empty(2, dtype=torch.uint64), query.new_empty((), dtype=torch.uint64))  # read only for dropout
    op = _aten._scaled_dot_product_flash_attention_backward.default
    return op(grad, query, key, value, output, log_total.contiguous(), *lengths, 0.0, causal, *seeds, scale=scale)


def _efficient_forward(
    query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, causal: bool, scale: float
) -> tuple[Tensor, Tensor]:
    op = _aten._scaled_dot_product_efficient_attention.default
    output, log_total, *_ = op(*_efficient_operands(query, key, value, bias), True, 0.0, causal, scale=scale)
    return output, log_total[..., : query.shape[2]]


def _efficient_backward(grad: Tensor, *operands: Tensor, causal: bool, scale: float) -> tuple[Tensor, ...]:
    query, key, value, bias, output, log_total = operands
    output = output.transpose(1, 2).contiguous().transpose(1, 2)  # the kernel assumes the strides that it gave
    padding = 0 if torch.version.hip else -query.shape[2] % 32
    log_total = functional.pad(log_total, (0, padding), value=math.inf).contiguous()
    seed = torch.empty((), dtype=torch.int64, device="cpu")  # read only for dropout
    rest = (output, log_total, seed, seed, 0.0, [True, True, True, False], causal)
    op = _aten._scaled_dot_product_efficient_attention_backward.default
    query_grad, *grads, _ = op(grad, *_efficient_operands(query, key, value, bias), *rest, scale=scale)
    if key.shape[1] != query.shape[1]:
        grads = [each.unflatten(1, (key.shape[1], -1)).sum(2, dtype=torch.float32) for each in grads]
    return query_grad, *grads


def _efficient_operands(query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None) -> tuple[Tensor | None, ...]:
    """That kernel knows neither grouped heads nor broadcasting, and the bias's rows must be aligned too."""
    if (repeats := query.shape[1] // key.shape[1]) > 1:
        key, value = key.repeat_interleave(repeats, 1), value.repeat_interleave(repeats, 1)
    if bias is not None:
        keys = key.shape[2]
        padded = bias.new_zeros((*bias.shape[:-1], keys + -keys % _ALIGNMENT))
        bias = padded[..., :keys].copy_(bias).expand(*query.shape[:3], keys)
    return query, key, value, bias


_CPU = Kernel(_cpu_forward, _cpu_backward)
_FLASH = Kernel(_flash_forward, _flash_backward)
_EFFICIENT = Kernel(_efficient_forward, _efficient_backward)
