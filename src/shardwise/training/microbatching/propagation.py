"""How taint passes from an op's operands to its results. `taints` has an item for each operand."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from shardwise._torch.tensors import owns_storage
from shardwise.tensor.dtensor import DTensor
from shardwise.training.microbatching.axis import is_timed
from shardwise.training.microbatching.forward import owner_of
from shardwise.training.microbatching.ops import Op, runs_on_shapes
from shardwise.training.microbatching.taint import UNKNOWN, Level, Taint, TaintedPlain, taint_of

Taints = Sequence[Taint | None]


def taints_of(op: Op, args: tuple[Any, ...], operands: list[Any]) -> Taints:
    taints, place = list(map(taint_of, operands)), op.example
    if place is not None and place < min(len(args), len(operands)) and operands[place] is args[place]:
        taints[place] = None
    return taints


def joined(taints: Taints) -> Taint:
    worst = max(filter(None, taints), key=lambda each: each.level)
    if worst.level < Level.MISSING:
        return worst
    return Taint(Level.MISSING, frozenset().union(*(each.causes for each in taints if each)))


def may_run(op: Op, call: tuple[Any, Any, Any], operands: list[Any], taints: Taints, targets: list[Any]) -> bool:
    """Whether the placeholders' numbers would reach nothing but tensors that can be marked."""
    if op.reads or not all(_takes(each, joined(taints)) for each in targets):
        return False
    return not op.may_shape_by(list(itertools.compress(operands, _placeholders(taints)))) or runs_on_shapes(*call)


def result_taint(op: Op, kwargs: dict[str, Any], operands: list[Any], taints: Taints) -> Taint:
    worst = joined(taints)
    curved = any(map(is_timed, operands)) or not op.is_linear(_placeholders(taints), kwargs)
    return UNKNOWN if worst.level == Level.LINEAR and curved else worst


def feeds_back(operands: list[Any], taints: Taints) -> bool:
    """Whether a total's gradient would come from all microbatches' samples. Then the op takes those whole."""
    shared = ((each, found) for each, found in zip(operands, taints, strict=True) if not is_timed(each))
    tracked = any(found and found.level < Level.MISSING and each.requires_grad for each, found in shared)
    return tracked and torch.is_grad_enabled() and any(map(is_timed, operands))


def _placeholders(taints: Taints) -> list[bool]:
    return [each is not None and each.level > Level.DERIVED for each in taints]


def _takes(target: Tensor, found: Taint) -> bool:
    """Whether a placeholder may be written to `target`. A plain one's other views would go unwatched."""
    if type(target) is not Tensor:
        return type(target) is TaintedPlain or type(target) is DTensor
    return (found.level == Level.MISSING or owner_of(target) is True) and owns_storage(target)
