"""Cross entropy and negative log likelihood. With sharded classes, the ranks exchange a few numbers per target."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from shardwise.tensor.dispatch import Op, rule
from shardwise.tensor.dtensor import DTensor
from shardwise.tensor.fallback import fallback
from shardwise.tensor.operands import finished
from shardwise.tensor.rules.labelled import is_sharded, run_filled
from shardwise.tensor.rules.loss import chosen_reduction, reduced_loss
from shardwise.tensor.rules.normalization import per_channel
from shardwise.tensor.rules.reduction import wide
from shardwise.tensor.solver import Labels, Shapes


def _with_whole_classes(shapes: Shapes) -> Labels:
    samples = (0, *range(2, len(shapes[0] or ())))
    scores = (0, None, *samples[1:])
    return Labels([scores, scores if shapes[1] == shapes[0] else samples, (None,)], [samples])


def _class_counts(target: Tensor, weight: Tensor | None, ignore_index: int) -> Tensor:
    """What each target adds to a mean's denominator."""
    counted = target != ignore_index
    return counted if weight is None else weight.detach()[target.masked_fill(~counted, 0).long()] * counted


def _with_sharded_classes(
    func: Op, input: Any, target: Tensor, weight: Tensor | None, ignore_index: int, label_smoothing: float = 0.0
) -> Any:
    scores = finished(input).to(wide(input.dtype))
    shift = scores.logsumexp(1, True) if func is functional.cross_entropy else 0
    weights = 1 if weight is None else per_channel(weight, input)
    if target.is_floating_point():
        smoothed = target * (1 - label_smoothing) + label_smoothing / input.shape[1]
        losses = ((shift - scores) * weights * smoothed).sum(1)
    else:
        ignored = target == ignore_index
        losses = (shift - scores.gather(1, target.masked_fill(ignored, 0).long().unsqueeze(1))).squeeze(1)
        if weight is not None:
            losses = losses * _class_counts(target, weight, ignore_index)
        if label_smoothing:
            losses = losses * (1 - label_smoothing) + ((shift - scores) * weights).mean(1) * label_smoothing
        losses = losses.masked_fill(ignored, 0)
    return losses if torch.is_autocast_enabled(input.device.type) else losses.to(input.dtype)


@rule("F.cross_entropy F.nll_loss")
def class_loss(
    func: Op,
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
    **smoothing: float,
) -> DTensor:
    reduction = chosen_reduction(reduction, size_average, reduce)
    if input.ndim < 2:
        return fallback(func, input, target, weight, ignore_index=ignore_index, reduction=reduction, **smoothing)
    probabilities = target.is_floating_point() and func is functional.cross_entropy
    if target.shape != (input.shape if probabilities else (input.shape[0], *input.shape[2:])):
        raise ValueError(f"Targets of shape {list(target.shape)} do not fit scores of shape {list(input.shape)}.")

    def on_shards(*shards: Tensor) -> Tensor:
        return func(*shards, ignore_index=ignore_index, reduction="none", **smoothing)

    if is_sharded(input, 1):
        losses = _with_sharded_classes(func, input, target, weight, ignore_index, **smoothing)
    else:
        losses = run_filled(_with_whole_classes, on_shards, (input, target, weight))
    return reduced_loss(losses, reduction, None if probabilities else _class_counts(target, weight, ignore_index))
