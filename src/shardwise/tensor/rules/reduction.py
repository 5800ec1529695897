"""Reductions. Over whole dims they are local. Over sharded dims each rank reduces its shard, and the ranks combine."""

import functools
import math
from typing import Any

import torch
from torch import Tensor

from shardwise.tensor.dispatch import Op, rule
from shardwise.tensor.dtensor import DTensor, wrap
from shardwise.tensor.layout import CACHE_SIZE, Layout
from shardwise.tensor.operands import finished, result_of
from shardwise.tensor.redistribute import combine, move
from shardwise.tensor.rules.autocast import in_float32
from shardwise.tensor.rules.slicing import wrapped_dim
from shardwise.tensor.sharding import Factor, axes_of, local_length

Dims = tuple[int, ...]


def reduced_dims(input: Tensor, dim: Any) -> Dims:
    """No dim, or an empty list of them, means all."""
    if type(dim) is int and (ndim := input.ndim):
        return (wrapped_dim(dim, ndim),)
    given = tuple(dim) if isinstance(dim, list | tuple) else () if dim is None else (dim,)
    dims = tuple(sorted(wrapped_dim(each, input.ndim) for each in given))
    if len(set(dims)) < len(dims):
        raise RuntimeError(f"A dim appears more than once in {list(given)}.")
    return dims if dims and input.ndim else tuple(range(input.ndim))


@functools.lru_cache(CACHE_SIZE)
def reduced_layout(layout: Layout, dims: Dims, keepdim: bool, summed: bool = False) -> Layout:
    kept = [dim for dim in range(len(layout.shape)) if keepdim or dim not in dims]
    shape = [1 if dim in dims else layout.shape[dim] for dim in kept]
    partial = tuple(sorted((*layout.partial, *layout.axes(*dims)))) if summed else layout.partial
    return Layout(layout.mesh, shape, [() if dim in dims else layout.shardings[dim] for dim in kept], partial)


def wide(dtype: torch.dtype) -> torch.dtype:
    """The dtype in which one device would accumulate."""
    return torch.float32 if dtype in (torch.float16, torch.bfloat16) else dtype


def locally(result: Any, input: DTensor, dims: Dims, keepdim: bool) -> Any:
    """Wraps what reducing the shard over whole dims gave."""
    layout = reduced_layout(input._layout, dims, keepdim)
    return wrap(result, layout) if isinstance(result, Tensor) else type(result)([wrap(each, layout) for each in result])


def _count(input: Tensor, dims: Dims) -> int:
    return math.prod(input.shape[dim] for dim in dims)


@rule("sum nansum mean")
def total(func: Op, input: DTensor, dim: Any = None, keepdim: bool = False, *, dtype: torch.dtype | None = None) -> Any:
    name = func.__name__
    if input._layout.partial and (name == "nansum" or dtype or input._reduced or not input.is_floating_point()):
        input = finished(input)  # the op is not linear, or the sum is known already
    dims, shard = reduced_dims(input, dim), input._local
    layout = reduced_layout(input._layout, dims, keepdim, True)
    if len(layout.partial) == len(input._layout.partial):
        return result_of(func(shard, dims, keepdim, dtype=dtype), layout)
    shard = shard.to(dtype or (in_float32(shard) if name == "sum" else shard.dtype))
    if name == "mean" and not (shard.is_floating_point() or shard.is_complex()):
        raise RuntimeError("mean() takes floating-point or complex values. Cast the input, or give a dtype.")
    is_half = wide(shard.dtype) != shard.dtype  # then the terms are rounded only once they are summed
    add_up = torch.nansum if name == "nansum" else torch.sum
    terms = add_up(shard, dims, keepdim, dtype=wide(shard.dtype) if is_half else dtype)
    result = result_of(terms / _count(input, dims) if name == "mean" else terms, layout)
    return result.to(shard.dtype) if is_half else result


@rule("T.sum_to_size")
def sum_to_size(func: Op, input: DTensor, *sizes: Any) -> Any:
    shape = func(input._layout.stand_in(), *sizes).shape
    padded = (1,) * (input.ndim - len(shape)) + tuple(shape)
    dims = [dim for dim, length in enumerate(padded) if length != input.shape[dim]]
    return (input.sum(dims, True) if dims else input).view(shape)


@rule("count_nonzero")
def count_nonzero(func: Op, input: DTensor, dim: Any = None) -> Any:
    return (input != 0).sum(dim)


@rule("nanmean")
def nanmean(func: Op, input: DTensor, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Any:
    return input.nansum(dim, keepdim, dtype=dtype) / (~input.isnan()).sum(dim, keepdim)


@rule("any all")
def logical(func: Op, input: DTensor, dim: Any = None, keepdim: bool = False) -> Any:
    input = finished(input)
    dims = () if dim in ((), []) else reduced_dims(input, dim)  # here an empty list means no dim
    layout = input._layout
    shard = func(input._local, dims, keepdim)
    shard = combine(shard, layout.mesh, layout.axes(*dims), "max" if func.__name__ == "any" else "min")
    return locally(shard, input, dims, keepdim)


def in_two_steps(input: DTensor, dims: Dims, keepdim: bool, function: Op) -> DTensor:
    """For a `function(shard, dims)` that keeps its dims, and gives the same when applied to its own partial results."""
    layout, shard = input._layout, input._local
    mesh, shape, shardings = layout.mesh, list(layout.shape), list(layout.shardings)
    for dim in dims:  # each rank that has elements gives one
        axes = axes_of(shardings[dim])
        members = mesh._along(axes, layout.coordinate)
        sizes = tuple(min(1, local_length(shape[dim], shardings[dim], mesh.shape, member)) for member in members)
        shape[dim], shardings[dim] = sum(sizes), (Factor(sum(sizes), axes, sizes),) if axes else ()
    spread = Layout(mesh, shape, shardings)
    if any(shard.shape[dim] == 0 for dim in dims):
        dtype = function(shard.new_ones([1] * shard.ndim), dims).dtype
        first = shard[tuple(slice(0, 1 if dim in dims else None) for dim in range(shard.ndim))]
        first = (first if dtype.is_complex else first.real).to(dtype)
    else:
        first = function(shard, dims)
    # The few partial results are shared as a sum with zeros, so that no reduction shows as a gather.
    sharding_axes = [axis for dim in dims for axis in axes_of(shardings[dim])]
    padded = spread.unsharded(sharding_axes).with_partial(layout.axes(*dims))
    result = function(combine(move(first, spread, padded), mesh, padded.partial), dims)
    return locally(result if keepdim else result.squeeze(dims), input, dims, keepdim)


@rule("prod")
def prod(func: Op, input: DTensor, dim: Any = None, keepdim: bool = False, *, dtype: torch.dtype | None = None) -> Any:
    input = finished(input)
    dims = reduced_dims(input, dim)

    def product(shard: Tensor, dims: Dims) -> Tensor:
        return functools.reduce(lambda result, dim: result.prod(dim, True, dtype=dtype), dims or (0,), shard)

    if input._layout.axes(*dims):
        return in_two_steps(input, dims, keepdim, product)
    result = product(input._local, dims)
    return locally(result if keepdim else result.squeeze(dims), input, dims, keepdim)


@rule("linalg.vector_norm")
def vector_norm(func: Op, x: Any, ord: Any = 2, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Any:
    x = finished(x)
    dims = reduced_dims(x, dim)
    if not x._layout.axes(*dims):
        return locally(func(x._local, ord, dims or None, keepdim, dtype=dtype), x, dims, keepdim)
    x = x.to(dtype or in_float32(x))
    if ord == 0:
        return (x != 0).sum(dims, keepdim).to(x.dtype.to_real())
    if math.isinf(ord):
        return x.abs().amax(dims, keepdim) if ord > 0 else x.abs().amin(dims, keepdim)
    norms = in_two_steps(x, dims, keepdim, lambda shard, dims: func(shard, ord, dims, True, dtype=wide(shard.dtype)))
    return norms.to(x.dtype.to_real())


@rule("dist")
def dist(func: Op, input: Tensor, other: Tensor, p: float = 2) -> Any:
    return torch.linalg.vector_norm(input - other, p)


@rule("linalg.norm")
def norm(
    func: Op, input: DTensor, ord: Any = None, dim: Any = None, keepdim: bool = False, *, dtype: Any = None
) -> Any:
    if ord is None or len(reduced_dims(input, dim)) == 1:
        return torch.linalg.vector_norm(input, 2 if ord is None else ord, dim, keepdim, dtype=dtype)
    if len(reduced_dims(input, dim)) != 2:
        raise RuntimeError("With ord given, linalg.norm takes a vector or a matrix. Name one or two dims.")
    return torch.linalg.matrix_norm(input, ord, dim or (0, 1), keepdim, dtype=dtype)


@rule("logsumexp special.logsumexp")
def logsumexp(func: Op, input: Any, dim: Any, keepdim: bool = False) -> Any:
    input = finished(input)
    dims = reduced_dims(input, dim)
    if not input._layout.axes(*dims):
        return locally(func(input._local, dims or dim, keepdim), input, dims, keepdim)
    dtype = in_float32(input) if input.is_floating_point() else torch.result_type(input, 1.0)
    input = input.to(wide(dtype))
    peak = input.detach().real.amax(dims, True).nan_to_num(0, 0, 0) if input.numel() else 0
    result = (input - peak).exp().sum(dims, True).log() + peak
    return (result if keepdim else result.squeeze(dims)).to(dtype)


@rule("var std var_mean std_mean")
def spread(
    func: Op, input: DTensor, dim: Any = None, unbiased: Any = None, keepdim: bool = False, *, correction: Any = None
) -> Any:
    if isinstance(dim, bool):
        dim, unbiased = None, dim
    correction = (1 if unbiased is None else int(unbiased)) if correction is None else correction
    input = finished(input)
    dims = reduced_dims(input, dim)
    if not input._layout.axes(*dims) and input._local.numel():
        return locally(func(input._local, dims or None, correction=correction, keepdim=keepdim), input, dims, keepdim)
    values: Any = input.to(wide(input.dtype))
    mean = finished(values.mean(dims, True))
    freedom = max(_count(input, dims) - correction, 0)
    if func.__name__.startswith("std"):  # the norm's gradient is 0 at 0, as std's is
        result = torch.linalg.vector_norm(values - mean, 2, dims, keepdim) / math.sqrt(freedom)
    else:
        distances = (values - mean).abs() if values.is_complex() else values - mean
        result = distances.square().sum(dims, keepdim) / freedom
    result = result.to(input.dtype.to_real())
    return (result, (mean if keepdim else mean.squeeze(dims)).to(input.dtype)) if "mean" in func.__name__ else result


@rule("_is_all_true")
def is_all_true(func: Op, input: DTensor) -> Tensor:
    """What PyTorch's checks of tensors call."""
    return input.all()
