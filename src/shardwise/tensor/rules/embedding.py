"""Embedding lookups. With the table sharded by rows, each rank looks up the ids that it holds: a partial sum."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from shardwise.tensor.dispatch import Op, rule
from shardwise.tensor.fallback import fallback
from shardwise.tensor.rules.labelled import filled, run_filled
from shardwise.tensor.rules.lookup import check_range, held_places
from shardwise.tensor.solver import equation, solve

_LOOKUP = equation("..., v e -> ... e")


def _prepare_table(weight: Tensor, ids: Tensor, max_norm: float | None, norm_type: float, sparse: bool) -> None:
    if sparse and weight.requires_grad:
        raise ValueError("A sharded embedding cannot have a sparse gradient. Use sparse=False.")
    if max_norm is not None:
        with torch.no_grad():
            torch.embedding_renorm_(weight.detach(), ids.contiguous(), max_norm, norm_type)


@rule("F.embedding")
def embedding(
    func: Op,
    input: Tensor,
    weight: Tensor,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Any:
    _prepare_table(weight, input, max_norm, norm_type, sparse)
    if scale_grad_by_freq:
        return fallback(func, input, weight, padding_idx, scale_grad_by_freq=True)
    plan, (ids, table) = solve(_LOOKUP, (input, weight))
    layout = plan.inputs[1]
    assert layout is not None
    if not layout.axes(0):
        return plan.result(func(ids, table, padding_idx), (table,))
    if padding_idx is not None and not -len(weight) <= padding_idx < len(weight):
        raise ValueError(f"padding_idx is {padding_idx}, but the table has {len(weight)} rows.")
    check_range(ids, layout.shape[0])
    places, held = held_places(ids, layout, 0)
    if padding_idx is not None:
        place, here = held_places(torch.tensor(padding_idx % layout.shape[0], device="cpu"), layout, 0)
        padding_idx = int(place) if here else None
    rows = func(places, filled(table, [0]), padding_idx)
    return plan.result(rows.masked_fill(~held.unsqueeze(-1), 0), (table,))


@rule("torch.embedding")
def table_first(
    func: Op,
    weight: Tensor,
    indices: Tensor,
    padding_idx: int = -1,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Any:
    padding = None if padding_idx < 0 else padding_idx
    return functional.embedding(indices, weight, padding, scale_grad_by_freq=scale_grad_by_freq, sparse=sparse)


@rule("F.embedding_bag")
def embedding_bag(
    func: Op,
    input: Tensor,
    weight: Tensor,
    *,
    offsets: Tensor | None,
    per_sample_weights: Tensor | None,
    max_norm: float | None,
    **options: Any,
) -> Any:
    """Bags that are rows keep their sharding, and so do the table's columns. PyTorch passes every option by name."""
    _prepare_table(weight, input, max_norm, options["norm_type"], options["sparse"])
    if options["scale_grad_by_freq"] or input.ndim not in (1, 2):
        return fallback(func, input, weight, offsets, per_sample_weights=per_sample_weights, **options)

    def on_shards(ids: Tensor, table: Tensor, starts: Tensor | None, factors: Tensor | None) -> Tensor:
        return func(ids, table, starts, per_sample_weights=factors, **options)

    text = "b _, _ e, _, b _ -> b e" if input.ndim == 2 else "_, _ e, _, _ -> _ e"
    return run_filled(equation(text), on_shards, (input, weight, offsets, per_sample_weights))
