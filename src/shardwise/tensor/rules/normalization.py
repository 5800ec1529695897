"""Softmax and the norm layers. Over whole dims they are local, and over cut dims they are built from reductions."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from shardwise.tensor.dispatch import Op, rule
from shardwise.tensor.dtensor import DTensor, wrap
from shardwise.tensor.operands import finished
from shardwise.tensor.rules.reduction import reduced_dims, wide
from shardwise.tensor.solver import Labels, Shapes, run


@rule("softmax log_softmax special.softmax special.log_softmax")
def softmax(func: Op, input: DTensor, dim: int, dtype: torch.dtype | None = None) -> Any:
    input = finished(input)
    if not input._layout.axes(*reduced_dims(input, dim)):
        return wrap(func(input._local, dim, dtype=dtype), input._layout.with_partial(()))
    dtype = dtype or input.dtype
    values = input.to(dtype).to(wide(dtype))
    shifted = values - values.detach().amax(dim, True) if values.numel() else values
    powers = shifted.exp()
    total = powers.sum(dim, True)
    return (shifted - total.log() if "log" in func.__name__ else powers / total).to(dtype)


def _over_last(shapes: Shapes, count: int) -> Labels:
    dims = (*range(len(shapes[0] or ()) - count), *[None] * count)
    return Labels([dims, *[(None,) * count] * (len(shapes) - 1)], [dims])


def _cuts_last(input: Tensor, shape: Sequence[int]) -> bool:
    if not shape or tuple(input.shape[input.ndim - len(shape) :]) != tuple(shape):
        raise RuntimeError(f"normalized_shape={list(shape)} is not how the input's shape {list(input.shape)} ends.")
    return isinstance(input, DTensor) and bool(input._layout.axes(*range(-len(shape), 0)))


def affine(values: Tensor, weight: Tensor | None, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    values = values if weight is None else values * weight
    return (values if bias is None else values + bias).to(dtype)


def standardized(input: Tensor, dims: Sequence[int], eps: float) -> Tensor:
    values = input.to(wide(input.dtype))
    centred = values - values.mean(dims, True)
    return centred * (centred.square().mean(dims, True) + eps).rsqrt()


@rule("F.layer_norm torch.layer_norm")
def layer_norm(
    func: Op,
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    cudnn_enable: bool = True,
) -> Any:
    count = len(normalized_shape)
    if _cuts_last(input, normalized_shape):
        return affine(standardized(input, tuple(range(-count, 0)), eps), weight, bias, input.dtype)
    return run(_over_last, lambda x, *rest: func(x, normalized_shape, *rest, eps), (input, weight, bias), count)


@rule("F.rms_norm torch.rms_norm")
def rms_norm(
    func: Op, input: Tensor, normalized_shape: Sequence[int], weight: Tensor | None = None, eps: float | None = None
) -> Any:
    count = len(normalized_shape)
    if _cuts_last(input, normalized_shape):
        values = input.to(wide(input.dtype))
        eps = torch.finfo(values.dtype).eps if eps is None else eps
        scale = (values.square().mean(tuple(range(-count, 0)), True) + eps).rsqrt()
        return affine(values * scale, weight, None, input.dtype)
    return run(_over_last, lambda x, weight: func(x, normalized_shape, weight, eps), (input, weight), count)
