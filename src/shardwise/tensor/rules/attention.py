"""Attention cut on batch or heads."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from shardwise.tensor.dispatch import Op, rule
from shardwise.tensor.solver import equation, run

_ATTENTION = equation("... _ _, ... _ _, ... _ _, ... _ _ -> ... _ _")


@rule("F.scaled_dot_product_attention")
def attention(
    func: Op,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    if enable_gqa and key.shape[-3] != query.shape[-3]:
        key, value = (_repeated(each, query.shape[-3]) for each in (key, value))
    if dropout_p:
        return _spelled_out(query, key, value, attn_mask, dropout_p, is_causal, scale)

    def on_pieces(*pieces: Tensor) -> Tensor:
        if not pieces[0].numel():
            return pieces[0].new_empty((*pieces[0].shape[:-1], value.shape[-1]))
        return func(*pieces, is_causal=is_causal, scale=scale)

    return run(_ATTENTION, on_pieces, (query, key, value, attn_mask))


def _repeated(heads: Tensor, count: int) -> Tensor:
    *batch, groups, length, width = heads.shape
    return heads.unsqueeze(-3).expand(*batch, groups, count // groups, length, width).flatten(-4, -3)


def _spelled_out(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, dropout_p: float, causal: bool, scale: float | None
) -> Tensor:
    """Dropout's mask must not depend on the cut, which rules out the fused kernel."""
    scores = query @ key.mT * (query.shape[-1] ** -0.5 if scale is None else scale)
    if causal:
        mask = torch.ones(scores.shape[-2:], dtype=torch.bool, device=scores.device).tril()
    if mask is not None:
        scores = scores.masked_fill(~mask, -math.inf) if mask.dtype == torch.bool else scores + mask
    blind = scores.isneginf().all(-1, True)  # a row that may see nothing gives zeros
    weights = scores.masked_fill(blind, 0).softmax(-1).masked_fill(blind, 0)
    return functional.dropout(weights, dropout_p) @ value
