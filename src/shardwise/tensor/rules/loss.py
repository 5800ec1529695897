"""Losses. Each is worked out element by element on the pieces, and a mean divides by the count over all ranks."""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardwise.tensor.dispatch import Op, rule
from shardwise.tensor.dtensor import DTensor, wrap
from shardwise.tensor.layout import Layout
from shardwise.tensor.operands import finished, piece_of
from shardwise.tensor.redistribute import combine
from shardwise.tensor.rules.lookup import check_range, held_places
from shardwise.tensor.rules.reduction import wide
from shardwise.tensor.solver import Labels, Shapes, run, solve


class SeenLoss(NamedTuple):
    result: DTensor
    reduction: str
    count: Tensor | int  # what a mean divides by, or would: a plain 0-dim tensor or a number, the same on every rank


_watch = threading.local()


@contextlib.contextmanager
def watching_losses() -> Iterator[list[SeenLoss]]:
    """Lists the loss ops that this rank runs on sharded tensors."""
    outer, _watch.seen = getattr(_watch, "seen", None), []
    try:
        yield _watch.seen
    finally:
        _watch.seen = outer


def chosen_reduction(reduction: str, size_average: bool | None = None, reduce: bool | None = None) -> str:
    if size_average is not None or reduce is not None:
        return "none" if reduce is False else "sum" if size_average is False else "mean"
    if reduction not in ("none", "mean", "sum"):
        raise ValueError(f"{reduction} is not a valid value for reduction. Use 'mean', 'sum' or 'none'.")
    return reduction


def reduced_loss(losses: DTensor, reduction: str, counts: Tensor | None = None) -> DTensor:
    """Reduces the elements' losses. `counts` says what each adds to a mean's denominator, and is 1 by default."""
    seen = getattr(_watch, "seen", None)
    if reduction == "none" and seen is None:
        return losses
    result = losses = finished(losses)
    layout = losses._layout
    axes = layout.axes(*range(losses.ndim))
    count: Any = losses.numel()
    terms = [] if reduction == "none" else [losses._local.sum(dtype=wide(losses.dtype))]
    if counts is not None:
        terms.append(piece_of(counts, layout).detach().sum(dtype=wide(losses.dtype)))
    totals = combine(torch.stack(terms), layout.mesh, axes) if terms else []  # the sum and the count in one call
    if counts is not None:
        count = totals[-1].detach()
    if reduction != "none":
        value = totals[0] / (count if reduction == "mean" else 1)
        result = wrap(value.to(losses.dtype), Layout(layout.mesh, ()))
    if seen is not None:
        seen.append(SeenLoss(result, reduction, count))
    return result


def _over_classes(shapes: Shapes, label: str | None) -> Labels:
    ndim = len(shapes[0] or ())
    scores = (label,) if ndim == 1 else (0, label, *range(2, ndim))
    rest = (0, *range(2, ndim)) if ndim > 1 else ()
    target = (
        scores
        if len(shapes[1] or ()) == ndim > 1 or shapes[0] == shapes[1] != (1,)
        else rest or (None,) * len(shapes[1] or ())
    )
    if target is rest and tuple(shapes[1] or ()) != tuple(shapes[0][dim] for dim in rest):  # type: ignore[index]
        raise ValueError(
            f"Targets of shape {list(shapes[1] or ())} do not fit scores of shape {list(shapes[0] or ())}."
        )
    return Labels([scores, target, (label,)], [rest])


def _class_counts(target: Tensor, weight: Tensor | None, ignore_index: int) -> Tensor:
    counted = target != ignore_index
    return counted if weight is None else weight.detach()[target.masked_fill(~counted, 0).long()] * counted


def _picked(scores: DTensor, target: Tensor, ignore_index: int) -> DTensor:
    """Each target's score, as a pending sum over the ranks that cut the classes."""
    plan, (piece, ids, _) = solve(_over_classes, (scores, target, None), "class")
    dim, layout = min(1, piece.ndim - 1), plan.inputs[0]
    assert layout is not None
    check_range(ids.masked_fill(ids == ignore_index, 0), layout.shape[dim])
    places, held = held_places(ids.long(), layout, dim)
    values = piece.gather(dim, places.unsqueeze(dim)).squeeze(dim) if piece.shape[dim] else piece.sum(dim)
    return plan.result(values.masked_fill(~held, 0), (piece,))


def _with_cut_classes(
    func: Op, input: DTensor, target: Tensor, weight: Tensor | None, ignore_index: int, smoothing: float
) -> Any:
    """The elements' losses, without gathering the scores: the ranks share only a few numbers for each target."""
    dim = min(1, input.ndim - 1)
    scores = finished(input).to(wide(input.dtype))
    shift = scores.logsumexp(dim, True) if func.__name__ == "cross_entropy" else scores.new_zeros([1] * input.ndim)
    spread = 1 if weight is None else weight.view(-1, *[1] * (input.ndim - dim - 1))
    if target.is_floating_point():
        losses = ((shift - scores) * spread * (target * (1 - smoothing) + smoothing / input.shape[dim])).sum(dim)
    else:
        target = target.reshape(input.shape[:dim] + input.shape[dim + 1 :])
        losses = shift.squeeze(dim) - _picked(scores, target, ignore_index)
        losses = losses if weight is None else losses * _class_counts(target, weight, ignore_index)
        if smoothing:
            losses = losses * (1 - smoothing) + ((shift - scores) * spread).mean(dim) * smoothing
        losses = losses.masked_fill(target == ignore_index, 0)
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
    if isinstance(input, DTensor) and input._layout.axes(min(1, input.ndim - 1)):
        losses = _with_cut_classes(func, input, target, weight, ignore_index, smoothing.get("label_smoothing", 0.0))
    else:

        def on_pieces(*pieces: Tensor) -> Tensor:
            return func(*pieces, ignore_index=ignore_index, reduction="none", **smoothing)

        losses = run(_over_classes, on_pieces, (input, target, weight), None)
    counts = None if target.is_floating_point() else _class_counts(target, weight, ignore_index).reshape(losses.shape)
    return reduced_loss(losses, reduction, counts)
