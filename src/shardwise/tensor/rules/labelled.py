"""Ways to run an op on the shards from nothing but the labels of its dims."""

import functools
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from shardwise.tensor.dispatch import Op, rule
from shardwise.tensor.dtensor import DTensor
from shardwise.tensor.fallback import fallback
from shardwise.tensor.solver import Labeller, equation, solve

Filler = Callable[[Tensor, list[int]], Tensor]
"""Makes stand-in values of a shape, with the dtype and device of a shard."""


def filled(shard: Tensor, dims: Iterable[int], filler: Filler = Tensor.new_zeros) -> Tensor:
    """`shard` with one stand-in entry in each of its empty `dims`. It stays in the graph."""
    for dim in dims:
        if not shard.shape[dim]:
            shape = [*shard.shape[:dim], 1, *shard.shape[dim + 1 :]]
            if shard.ndim == 1 and shard.requires_grad:  # cat would give it a gradient that has no graph
                shard = filler(shard, shape) + shard.sum(dtype=shard.dtype)
            else:
                shard = torch.cat([shard, filler(shard, shape)], dim)
    return shard


def _without_gradient(shard: Any) -> Any:
    """Stays in the graph but gets zeros, so that a NaN from a stand-in cannot reach a weight's gradient."""
    if not isinstance(shard, Tensor) or not shard.requires_grad:
        return shard
    return torch.where(shard.new_zeros((), dtype=torch.bool), shard, shard.detach())


def run_filled(
    labeller: Labeller, function: Op, operands: Sequence[Any], *params: Hashable, filler: Filler = Tensor.new_zeros
) -> Any:
    """Like `solver.run`, for kernels that refuse or mishandle empty shards.

    A rank with an empty shard runs the op on one stand-in entry and drops that entry's results, so it builds the same
    graph as the others. If the op sums over the empty dim, the stand-in must be zeros.
    """
    plan, shards = solve(labeller, operands, *params)
    lacking: set[Hashable] = set()
    if plan.thin:
        for index, (layout, labels) in enumerate(zip(plan.inputs, plan.labels.inputs, strict=True)):
            if layout is not None and labels is not None:
                dims = [dim for dim, length in enumerate(layout.shape) if length and not layout.local_shape[dim]]
                shards[index] = filled(shards[index], dims, filler)
                lacking.update(labels[dim] for dim in dims)
        if lacking.intersection(plan.labels.outputs[0]):
            shards = [_without_gradient(shard) for shard in shards]

    def wrapped(shard: Tensor, index: int) -> Any:
        for dim, label in enumerate(plan.labels.outputs[index]):
            if label in lacking:
                shard = shard.narrow(dim, 0, 0)
        return plan.result(shard, (), index)

    result = function(*shards)
    if isinstance(result, Tensor):
        return wrapped(result, 0)
    return type(result)([wrapped(shard, index) for index, shard in enumerate(result)])


def is_sharded(tensor: Tensor, *dims: int) -> bool:
    return isinstance(tensor, DTensor) and bool(tensor._layout.axes(*dims))


def holds_tensor(values: Iterable[Any]) -> bool:
    return any(isinstance(value, Tensor) for value in values)


def by_equations(table: dict[str, str], filler: Filler = Tensor.new_zeros) -> None:
    """Registers rules from `{names of ops: labels of their leading arguments and of their outputs}`."""
    for names, text in table.items():
        count = text.partition("->")[0].count(",") + 1
        rule(names)(functools.partial(_by_equation, equation(text), count, filler))


def _by_equation(labeller: Labeller, count: int, filler: Filler, func: Op, /, *args: Any, **kwargs: Any) -> Any:
    operands, rest = args[:count], args[count:]
    ndims = tuple(each.ndim if isinstance(each, Tensor) else None for each in operands)
    if len(operands) < count or holds_tensor((*rest, *kwargs.values())) or not _can_be_sharded(labeller, ndims):
        return fallback(func, *args, **kwargs)
    return run_filled(labeller, lambda *shards: func(*shards, *rest, **kwargs), operands, filler=filler)


@functools.cache
def _can_be_sharded(labeller: Labeller, ndims: tuple[int | None, ...]) -> bool:
    """False if every dim must be whole, as for a single matrix's inverse, or if the labels do not fit the call."""
    try:
        labels = labeller([None if ndim is None else (1,) * ndim for ndim in ndims])
    except RuntimeError:
        return False
    return any(label is not None for dims in labels.inputs for label in dims or ())


def through_copy(func: Op, input: Tensor, /, *args: Any, **kwargs: Any) -> Tensor:
    """Runs an in-place method by its out-of-place form. Backward may need the old values, hence the clone."""
    return input.copy_(getattr(input.clone(), func.__name__.removesuffix("_"))(*args, **kwargs))
