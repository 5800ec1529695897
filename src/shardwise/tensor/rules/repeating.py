"""Ops that repeat elements. Each rank repeats those that it holds."""

import operator
from typing import Any

import torch
from torch import Tensor

from shardwise.tensor.dispatch import Op, rule
from shardwise.tensor.dtensor import DTensor, wrap
from shardwise.tensor.fallback import fallback, gathered
from shardwise.tensor.layout import Layout
from shardwise.tensor.rules.slicing import wrapped_dim
from shardwise.tensor.sharding import scaled


def _counts(args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[int]:
    """Reads `f(2, 3)`, `f((2, 3))` and `f(name=(2, 3))`."""
    given = (*args, *kwargs.values())
    return [operator.index(count) for count in (given[0] if given and isinstance(given[0], list | tuple) else given)]


@rule("T.repeat")
def repeat(func: Op, input: DTensor, /, *args: Any, **kwargs: Any) -> Any:
    counts, layout = _counts(args, kwargs), input._layout
    added = len(counts) - input.ndim
    if added < 0 or min(counts, default=0) < 1:  # an error, or no elements
        return gathered(func, input, counts)
    shape = [count * length for count, length in zip(counts, (1,) * added + tuple(input.shape), strict=True)]
    # A dim that is longer than its factors holds them once for each repeat.
    return wrap(
        func(input._local, counts), Layout(layout.mesh, shape, ((),) * added + layout.shardings, layout.partial)
    )


@rule("tile")
def tile(func: Op, input: DTensor, /, *args: Any, **kwargs: Any) -> Any:
    counts = _counts(args, kwargs)
    return input.repeat([1] * (input.ndim - len(counts)) + counts)


@rule("repeat_interleave")
def repeat_interleave(
    func: Op, input: Tensor, repeats: Any = None, dim: int | None = None, *, output_size: int | None = None
) -> Any:
    if repeats is None:
        return fallback(func, input, output_size=output_size)
    if dim is None:
        input, dim = input.flatten(), 0
    if not isinstance(input, DTensor) or not input.ndim:
        return fallback(func, input, repeats, dim, output_size=output_size)
    dim, layout = wrapped_dim(dim, input.ndim), input._layout
    if isinstance(repeats, Tensor) or repeats < 1 or output_size not in (None, input.shape[dim] * repeats):
        counts = repeats.full_tensor() if isinstance(repeats, DTensor) else repeats
        places = func(torch.arange(input.shape[dim], device=input.device), counts, output_size=output_size)
        return input.index_select(dim, places)
    sharding = layout.shardings[dim]
    sharding = (*sharding[:-1], scaled(sharding[-1], repeats)) if sharding else ()
    return wrap(func(input._local, repeats, dim), layout.with_sharding(dim, sharding, input.shape[dim] * repeats))
