"""Ops on lists of tensors, as optimizers use them: one call on the pieces, with each position aligned on its own."""

from typing import Any

import torch
from torch import Tensor

from shardwise.tensor.dispatch import Op, rule
from shardwise.tensor.dtensor import DTensor, wrap
from shardwise.tensor.fallback import fallback, name_of
from shardwise.tensor.operands import finished
from shardwise.tensor.rules.pointwise import broadcasting
from shardwise.tensor.solver import solve

_NOT_ELEMENTWISE = ("_foreach_norm", "_foreach_max", "_foreach_powsum", "_foreach_mm")
_ELEMENTWISE = [name for name in dir(torch) if name.startswith("_foreach_") and name not in _NOT_ELEMENTWISE]


@rule(
    " ".join(
        f"torch.{name}" for name in [*_ELEMENTWISE, "_fused_adam_", "_fused_adamw_", "_fused_sgd_", "_fused_adagrad_"]
    )
)
def foreach(func: Op, /, *args: Any, **kwargs: Any) -> Any:
    name = name_of(func)
    writes, fused = name.endswith("_"), name.startswith("_fused")
    values = [*args, *kwargs.values()]
    lists = [
        place
        for place, value in enumerate(values)
        if isinstance(value, list | tuple) and value and isinstance(value[0], Tensor)
    ]
    rows = list(zip(*(values[place] for place in lists), strict=True))
    # A fused step writes to all its lists, so none of them may be a moved copy.
    targets = [each for row in rows for each in (row if fused else row[:1]) if each.ndim or isinstance(each, DTensor)]
    if (
        (writes and not all(isinstance(each, DTensor) and not each._layout.partial for each in targets))
        or (fused and not all(_aligned(row) for row in rows))
        or any(isinstance(value, Tensor) and value.requires_grad and torch.is_grad_enabled() for value in values)
    ):
        return fallback(func, *args, **kwargs)

    plans, pieces = [], []
    for row in rows:
        if _aligned(row) or DTensor not in map(type, row):
            plans.append(None)
            pieces.append([each._local if isinstance(each, DTensor) else each for each in row])
        elif writes and not isinstance(row[0], DTensor):
            return fallback(func, *args, **kwargs)
        else:
            plan, moved = solve(broadcasting, row, False, writes)
            plans.append(plan)
            pieces.append(moved)
    values = [_whole_piece(value) if isinstance(value, DTensor) else value for value in values]
    for place, column in zip(lists, zip(*pieces, strict=True), strict=True):
        values[place] = list(column)
    results = func(*values[: len(args)], **dict(zip(kwargs, values[len(args) :], strict=True)))
    if writes:
        return None if results is None else args[0]
    return tuple(
        plan.result(result, moved)
        if plan
        else wrap(result, row[0]._layout.dense)
        if isinstance(row[0], DTensor)
        else result
        for result, plan, moved, row in zip(results, plans, pieces, rows, strict=True)
    )


def _aligned(row: tuple[Tensor, ...]) -> bool:
    """Whether the tensors have the first one's layout, but for plain numbers such as step counts."""
    first = row[0]
    if not isinstance(first, DTensor) or first._layout.partial:
        return False
    return all(
        each._layout.matches(first._layout) if isinstance(each, DTensor) else each.ndim == 0 and not each.requires_grad
        for each in row[1:]
    )


def _whole_piece(value: DTensor) -> Tensor:
    return finished(value)._local if value.ndim == 0 else value.full_tensor()


@rule("torch._foreach_norm")
def norms(func: Op, tensors: list[Tensor], ord: Any = 2, dtype: torch.dtype | None = None) -> tuple[Tensor, ...]:
    return tuple(torch.linalg.vector_norm(each, ord, dtype=dtype) for each in tensors)


@rule("torch._foreach_max")
def maxima(func: Op, tensors: list[Tensor]) -> tuple[Tensor, ...]:
    return tuple(each.max() for each in tensors)
