"""Views that keep all the elements: reshapes, permutations and broadcasts.

Each op is first run on a meta tensor with the one-device shape and strides. That reads its arguments, gives PyTorch's
own errors, and tells whether one device would give a view or a copy.
"""

import contextlib
import functools
import operator
from typing import Any

import torch
from torch import Tensor

from shardwise.tensor.aliasing import mirrored, viewed
from shardwise.tensor.dispatch import Op, rule
from shardwise.tensor.dtensor import DTensor, rebind, wrap
from shardwise.tensor.fallback import fallback
from shardwise.tensor.layout import CACHE_SIZE, Layout
from shardwise.tensor.operands import moved, result_of
from shardwise.tensor.reshaping import reshape_plan

_INT = frozenset([int])


def frozen(value: Any) -> Any:
    """Sizes and dims in a form that can be a key."""
    if type(value) is tuple and _INT.issuperset(map(type, value)):
        return value
    if isinstance(value, list | tuple):
        return tuple([each if type(each) is int else frozen(each) for each in value])
    if isinstance(value, Tensor):
        return operator.index(value) if value.ndim == 0 else tuple(value.tolist())
    return value


def view_of(base: DTensor, shard: Tensor, layout: Layout) -> DTensor:
    """Wraps a view of `base`'s shard. A single number's partial sum is reduced at once, like any result's."""
    if base._mirror is None and not layout.partial:
        return wrap(shard, layout)
    result = viewed(base, shard, layout)
    return mirrored(result, layout.with_partial(())) if layout.partial and not layout.shape else result


def view_in(input: DTensor, layout: Layout) -> DTensor:
    """`input`, or a mirror of it if it is not in `layout` already."""
    if layout is input._layout:
        return input
    if layout.differs_in_marks_only(input._layout):
        return viewed(input, input._local, layout)
    return mirrored(input, layout)


@functools.lru_cache(CACHE_SIZE)
def _reshaping(func: Op, layout: Layout, args: tuple, keywords: tuple) -> tuple[Layout, Layout, bool]:
    shape = func(torch.empty(layout.shape, device="meta"), *args, **dict(keywords)).shape
    source, target = reshape_plan(layout, shape)
    if layout.strides is None:
        return source, target, False
    try:
        return source, target.like(layout.stand_in().view(shape)), False
    except RuntimeError:
        return source, target, func is not Tensor.view


@rule("T.view reshape flatten unflatten ravel")
def reshape(func: Op, input: DTensor, *args: Any, **kwargs: Any) -> Any:
    if torch.dtype in map(type, (*args, *kwargs.values()) if kwargs else args):
        return _reinterpreted(func, input, *args, **kwargs)
    source, target, copies = _reshaping(
        func, input._layout, frozen(args), frozen(tuple(kwargs.items())) if kwargs else ()
    )
    if (
        input._lazy
        and source.matches(input._layout)
        and (lazy := input._lazy.reshaped(source, target, copies)) is not None
    ):
        return lazy
    if copies:
        shard = moved(input, source)._local.clone(memory_format=torch.contiguous_format)
        return result_of(shard.view(target.local_shape), target)
    input = input if source is input._layout else view_in(input, source)
    if not input._local.is_contiguous():
        with contextlib.suppress(RuntimeError):
            return view_of(input, input._local.view(target.local_shape), target)
        input = mirrored(input, source)  # the shard's strides are not those that one device would have
    return view_of(input, input._local.view(target.local_shape), target)


def _reinterpreted(func: Op, input: DTensor, dtype: torch.dtype) -> Any:
    if dtype.itemsize != input.dtype.itemsize or input._layout.partial:
        return fallback(func, input, dtype)
    return viewed(input, input._local.view(dtype), input._layout)


@rule("T.view_as T.reshape_as T.expand_as")
def shaped_as(func: Op, input: Tensor, other: Tensor) -> Tensor:
    return getattr(input, func.__name__.removesuffix("_as"))(other.shape)


@functools.lru_cache(CACHE_SIZE)
def _rearranging(func: Op, layout: Layout, args: tuple, keywords: tuple) -> Layout | None:
    """Follows each dim through the op by giving it a stride of its own. None if a sharded dim is dropped."""
    marks = [1009 + 2 * dim for dim in range(len(layout.shape))]
    marked = func(torch.empty_strided(layout.shape, marks, device="meta"), *args, **dict(keywords))
    origins = [marks.index(stride) if stride in marks else None for stride in marked.stride()]
    for dim in range(len(origins) - 1):  # a new dim before a dim of length 1 borrows its stride
        if origins[dim] is not None and origins[dim] == origins[dim + 1]:
            origins[dim] = None
    if layout.axes(*(dim for dim in range(len(marks)) if dim not in origins)):
        return None
    shardings = [() if origin is None else layout.shardings[origin] for origin in origins]
    return Layout(layout.mesh, marked.shape, shardings, layout.partial).like(
        func(layout.stand_in(), *args, **dict(keywords))
    )


@rule("transpose swapaxes swapdims permute movedim moveaxis t T.T T.mT T.H T.mH adjoint unsqueeze")
def rearrange(func: Op, input: DTensor, *args: Any, **kwargs: Any) -> DTensor:
    args = frozen(args)
    target = _rearranging(func, input._layout, args, frozen(tuple(kwargs.items())) if kwargs else ())
    assert target is not None
    if input._lazy and (lazy := input._lazy.rearranged(lambda shard: func(shard, *args, **kwargs), target)) is not None:
        return lazy
    return view_of(input, func(input._local, *args, **kwargs), target)


@rule("squeeze")
def squeeze(func: Op, input: DTensor, *args: Any, **kwargs: Any) -> DTensor:
    target = _rearranging(func, input._layout, frozen(args), frozen(tuple(kwargs.items())))
    if target is None:
        return reshape(func, input, *args, **kwargs)
    return view_of(input, input._local.view(target.local_shape), target)


@rule("T.transpose_ T.swapaxes_ T.swapdims_ T.t_ T.squeeze_ T.unsqueeze_")
def rearrange_(func: Op, input: DTensor, *args: Any, **kwargs: Any) -> DTensor:
    if input._leaf is not None:
        raise RuntimeError("The shape of a leaf that requires a gradient cannot change in place. Drop the underscore.")
    result = getattr(input, func.__name__[:-1])(*args, **kwargs)
    rebind(input, result._local, result._layout)
    input._mirror = result._mirror
    return input


@functools.lru_cache(CACHE_SIZE)
def _expanding(func: Op, layout: Layout, args: tuple, keywords: tuple) -> tuple[Layout, Layout]:
    result = func(layout.stand_in(), *args, **dict(keywords))
    added = result.ndim - len(layout.shape)
    grown = [axis for axis, dim in layout.homes.items() if layout.shape[dim] != result.shape[added + dim]]
    source = layout.unsharded(grown) if grown else layout
    return source, Layout(layout.mesh, result.shape, ((),) * added + source.shardings, layout.partial).like(result)


@rule("T.expand broadcast_to")
def expand(func: Op, input: DTensor, *args: Any, **kwargs: Any) -> DTensor:
    source, target = _expanding(func, input._layout, frozen(args), frozen(tuple(kwargs.items())))
    input = view_in(input, source)
    return view_of(input, input._local.expand(target.local_shape), target)


@rule("torch.broadcast_tensors")
def broadcast_tensors(func: Op, *tensors: Tensor) -> tuple[Tensor, ...]:
    shape = torch.broadcast_shapes(*(each.shape for each in tensors))
    return tuple(each if each.shape == shape else each.expand(shape) for each in tensors)


@rule("torch.view_as_real")
def view_as_real(func: Op, input: DTensor) -> DTensor:
    layout = input._layout
    return viewed(
        input, func(input._local), Layout(layout.mesh, (*layout.shape, 2), (*layout.shardings, ()), layout.partial)
    )


@rule("torch.view_as_complex")
def view_as_complex(func: Op, input: DTensor) -> DTensor:
    input = view_in(
        input, input._layout.unsharded([axis for axis, dim in input._layout.homes.items() if dim == input.ndim - 1])
    )
    layout, shard = input._layout, input._local
    shard = func(shard) if shard.numel() else torch.complex(*shard.unbind(-1))  # an empty shard's strides are refused
    return view_of(input, shard, Layout(layout.mesh, layout.shape[:-1], layout.shardings[:-1], layout.partial))
