"""The ops that only CUDA has, such as fused attention, and Triton's launches. Each counts as one kernel.

The attention ops assert what the real kernels assume of their operands, according to PyTorch's source, and follow their
conventions: how a causal mask is aligned, how the log-sum-exp is padded, and the strides of the output.
"""

import importlib.abc
import importlib.util
import math
import os
import sys
from typing import NamedTuple

import torch
from torch.nn import functional

from tests.cuda.stand_in.counters import one_kernel

_HALF = (torch.float16, torch.bfloat16)
_library = torch.library.Library("aten", "IMPL", "CUDA")


class Params(NamedTuple):
    query: torch.Tensor
    key: torch.Tensor
    value: torch.Tensor
    attn_mask: torch.Tensor | None
    dropout: float
    is_causal: bool
    enable_gqa: bool


def _can_use_flash(params):
    query, key, _, mask, _, causal, grouped = params
    fits = query.dtype in _HALF and query.shape[-1] <= 256 and (grouped or query.shape[1] == key.shape[1])
    square = not causal or query.shape[2] == key.shape[2]
    return torch.backends.cuda.flash_sdp_enabled() and fits and square and mask is None


def _can_use_efficient(params):
    query, key = params[:2]
    fits = query.dtype in (*_HALF, torch.float32) and query.shape[1] == key.shape[1]
    return torch.backends.cuda.mem_efficient_sdp_enabled() and fits and query.shape[-1] * query.itemsize % 16 == 0


def _assert_aligned(*tensors):
    for each in tensors:
        assert each.is_cuda and each.ndim == 4 and each.stride(-1) == 1 and each.dtype == tensors[0].dtype
        assert all(step * each.itemsize % 16 == 0 for step in (each.storage_offset(), *each.stride()[:-1]))


def _per_query_head(x, query):
    return x.float().repeat_interleave(query.shape[1] // x.shape[1], 1)


def _scores(query, key, bias, diagonal, scale):
    scores = query.float() @ _per_query_head(key, query).mT * scale
    scores = scores if bias is None else scores + bias
    if diagonal is None:
        return scores
    return scores.masked_fill(torch.ones_like(scores, dtype=torch.bool).triu(diagonal + 1), -math.inf)


def _forward(query, key, value, bias, diagonal, scale):
    scores = _scores(query, key, bias, diagonal, scale)
    log_total = scores.logsumexp(-1).nan_to_num(neginf=0)
    output = (scores - log_total[..., None]).exp() @ _per_query_head(value, query)
    return output.to(query.dtype).transpose(1, 2).contiguous().transpose(1, 2), log_total


def _backward(grad, query, key, value, bias, output, log_total, diagonal, scale):
    assert grad.dtype == output.dtype == query.dtype and log_total.dtype == torch.float32 and log_total.is_contiguous()
    weights = (_scores(query, key, bias, diagonal, scale) - log_total[..., : query.shape[2], None]).exp()
    grad = grad.float()
    scores_grad = weights * (grad @ _per_query_head(value, query).mT - (grad * output).sum(-1, True)) * scale
    others = (
        each.unflatten(1, (key.shape[1], -1)).sum(2) for each in (scores_grad.mT @ query.float(), weights.mT @ grad)
    )
    return tuple(each.to(query.dtype) for each in (scores_grad @ _per_query_head(key, query), *others))


def _flash_diagonal(query, key, value, dropout, causal):
    _assert_aligned(query, key, value)
    assert query.dtype in _HALF and query.shape[-1] % 8 == 0 and not dropout
    return key.shape[2] - query.shape[2] if causal else None


def _efficient_diagonal(query, key, value, bias, dropout, causal):
    _assert_aligned(query, key, value, *([] if bias is None else [bias]))
    assert query.dtype != torch.float64 and query.shape[1] == key.shape[1] and not dropout
    assert bias is None or bias.shape == (*query.shape[:3], key.shape[2])
    return 0 if causal else None


@one_kernel()
def _flash(query, key, value, dropout=0.0, causal=False, debug=False, *, scale):
    results = _forward(query, key, value, None, _flash_diagonal(query, key, value, dropout, causal), scale)
    return *results, None, None, query.shape[2], key.shape[2], *(query.new_empty(0) for _ in range(3))


@one_kernel()
def _flash_backward(grad, query, key, value, output, log_total, *rest, scale):
    starts, _, _, _, dropout, causal, _, _ = rest
    assert starts is None and log_total.shape == query.shape[:3]
    diagonal = _flash_diagonal(query, key, value, dropout, causal)
    return _backward(grad, query, key, value, None, output, log_total, diagonal, scale)


@one_kernel()
def _efficient(query, key, value, bias, gives_log_total, dropout=0.0, causal=False, *, scale):
    assert gives_log_total
    diagonal = _efficient_diagonal(query, key, value, bias, dropout, causal)
    output, log_total = _forward(query, key, value, bias, diagonal, scale)
    padded = functional.pad(log_total, (0, -query.shape[2] % 32), value=math.inf)
    return output, padded, query.new_empty(0), query.new_empty(0)


@one_kernel()
def _efficient_backward(grad, query, key, value, bias, output, log_total, _, __, dropout, ___, causal=False, *, scale):
    assert log_total.shape[-1] % 32 == 0 and output.transpose(1, 2).is_contiguous()
    diagonal = _efficient_diagonal(query, key, value, bias, dropout, causal)
    return *_backward(grad, query, key, value, bias, output, log_total, diagonal, scale), None


@one_kernel()
def _histc(x, *args):
    """CUDA's takes integers too, and the CPU's does not."""
    return x.cpu().to(x.dtype if x.is_floating_point() else torch.float64).histc(*args).to(x)


class _TritonFinder(importlib.abc.MetaPathFinder):
    """Importing Triton takes long, so its interpreter is changed only once somebody does."""

    def find_spec(self, name, path, target=None):
        if name != "triton.runtime.interpreter":
            return None
        sys.meta_path.remove(self)
        spec = importlib.util.find_spec(name)
        load = spec.loader.exec_module

        def load_and_count(module):
            load(module)
            module.GridExecutor.__call__ = one_kernel()(module.GridExecutor.__call__)

        spec.loader.exec_module = load_and_count
        return spec


def install():
    _library.impl("histc", _histc)
    _library.impl("_scaled_dot_product_flash_attention", _flash)
    _library.impl("_scaled_dot_product_flash_attention_backward", _flash_backward)
    _library.impl("_scaled_dot_product_efficient_attention", _efficient)
    _library.impl("_scaled_dot_product_efficient_attention_backward", _efficient_backward)
    torch.backends.cuda.SDPAParams = Params
    torch.backends.cuda.can_use_flash_attention = _can_use_flash
    torch.backends.cuda.can_use_efficient_attention = _can_use_efficient
    os.environ["TRITON_INTERPRET"] = "1"
    sys.meta_path.insert(0, _TritonFinder())
