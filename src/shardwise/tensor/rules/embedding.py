"""Embedding lookups. With the table cut by rows each rank looks up the ids that it holds, which leaves a pending sum."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from shardwise.tensor.dispatch import Op, rule
from shardwise.tensor.fallback import fallback
from shardwise.tensor.layout import Layout
from shardwise.tensor.solver import equation, solve

_LOOKUP = equation("..., v e -> ... e")


def held_places(ids: Tensor, layout: Layout, dim: int) -> tuple[Tensor, Tensor]:
    """Where each of `ids` lies in this rank's piece of `dim` (0 if elsewhere), and whether it lies there at all."""
    places, held, offset = torch.zeros_like(ids), torch.zeros_like(ids, dtype=torch.bool), 0
    for start, stop in layout.spans()[dim]:
        inside = (ids >= start) & (ids < stop)
        places, held = torch.where(inside, ids + (offset - start), places), held | inside
        offset += stop - start
    return places, held


def check_range(ids: Tensor, length: int) -> None:
    """An id that no rank holds would otherwise count as zeros."""
    if ids.numel() and not ids.is_meta and not 0 <= ids.min() <= ids.max() < length:
        raise IndexError(
            f"index out of range: the ids go from {ids.min()} to {ids.max()}, but there are {length} entries."
        )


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
    if sparse and weight.requires_grad:
        raise ValueError("A sharded embedding cannot have a sparse gradient. Use sparse=False.")
    if max_norm is not None:
        with torch.no_grad():
            fallback(torch.embedding_renorm_, weight.detach(), input.contiguous(), max_norm, norm_type)
    if scale_grad_by_freq:
        return fallback(func, input, weight, padding_idx, scale_grad_by_freq=True)
    plan, (ids, table) = solve(_LOOKUP, (input, weight))
    layout = plan.inputs[1]
    assert layout is not None
    if not layout.axes(0):
        return plan.result(func(ids, table, padding_idx), (table,))
    check_range(ids, layout.shape[0])
    places, held = held_places(ids, layout, 0)
    if padding_idx is not None:
        place, here = held_places(torch.tensor(padding_idx % layout.shape[0]), layout, 0)
        padding_idx = int(place) if here else None
    rows = func(places, table if len(table) else functional.pad(table, (0, 0, 0, 1)), padding_idx)
    return plan.result(rows.masked_fill(~held.unsqueeze(-1), 0), (table,))
