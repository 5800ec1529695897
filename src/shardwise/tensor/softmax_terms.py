"""What cross-entropy needs to know of each row of logits, worked out a chunk of the classes at a time.

From lazy logits, the chunks are computed as they are needed, and only for the rows that have a target. Backward gets as
many of them from forward as would fit in the head's weight, and computes the others again.
"""

import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardwise._torch import onednn
from shardwise._torch.graphs import graph_is_kept
from shardwise._torch.products import AddsInPlace, private_alias
from shardwise._torch.saving import write_count
from shardwise.errors import ShardwiseError
from shardwise.tensor.lazy_logits import Function, Lazy, Product, as_rows
from shardwise.tensor.rehearsal import stands_for_gpu
from shardwise.tensor.stand_ins import WRITTEN, edge_of, gradients_at, is_filled, is_watched

_CPU_CHUNK, _GPU_CHUNK = 1 << 20, 1 << 26  # logits: few enough for the cache, or enough to hide the kernels' launches
_NARROWEST_CHUNK = 512
_ALWAYS_KEPT = 1 << 24


class Terms(NamedTuple):
    """Each has a row for every chunk, and a column for every row of logits."""

    shift: Tensor  # the largest logit, which is a constant to autograd
    mass: Tensor  # the sum of exp(logit - shift)
    picked: Tensor  # the target's logit, or 0 if the chunk lacks it
    spread: Tensor  # the sum of (logit - shift), each times its class's weight; only for label smoothing
    weight: Tensor  # the sum of those weights


class Targets(NamedTuple):
    rows: Tensor | None  # those that count, or None for all
    columns: Tensor  # of each such row's target in this rank's shard, or -1
    smoothing: Tensor | None  # the weight of each of this rank's classes, if labels are smoothed


def terms_of(logits: Tensor, targets: Targets) -> Terms:
    """Of a shard that has been computed, as one chunk."""
    logits = as_rows(logits, 1)
    logits = logits if targets.rows is None else logits.index_select(0, targets.rows)
    return Terms(*(each.unsqueeze(0) for each in _chunk_terms(logits, targets, 0)))


def lazy_terms_of(lazy: Lazy, targets: Targets) -> Terms:
    product = lazy.product
    product.was_fused = True
    with product.as_it_was():
        hidden, functions = lazy.factors()
        hidden = hidden if targets.rows is None else hidden.index_select(0, targets.rows)
        facts = _Facts(targets, functions, lazy.stand_ins(), weakref.ref(product))
        logits = facts.stand_ins[-1] if facts.stand_ins else None
        terms = Terms(*_Chunked.apply(facts, hidden, logits, product.bias, product.weight))
        product.entered_by(terms.mass)
    return terms


def chunk_starts(rows: int, classes: int, device: torch.device) -> range:
    """The width is a power of two, so that few shapes arise."""
    width = (_CPU_CHUNK if device.type == "cpu" and not stands_for_gpu() else _GPU_CHUNK) // max(rows, 1)
    return range(0, max(classes, 1), max(1 << width.bit_length() >> 1, _NARROWEST_CHUNK))


def _widened(logits: Tensor) -> Tensor:
    return logits.to(torch.promote_types(logits.dtype, torch.float32))


def _own_columns(targets: Targets, start: int, width: int) -> tuple[Tensor, Tensor]:
    """Each target's column in a chunk, and whether it really lies there."""
    columns = targets.columns - start
    clamped = columns.clamp(0, width - 1)
    return clamped.unsqueeze(1), clamped == columns


def _chunk_terms(logits: Tensor, targets: Targets, start: int, shift: Tensor | None = None) -> Terms:
    logits, width = _widened(logits), logits.shape[1]
    lowest = torch.finfo(logits.dtype).min  # so that a chunk of -inf has no mass, and is not NaN
    if not width:
        zeros = logits.sum(1)
        return Terms(torch.full_like(zeros, lowest), zeros, zeros, zeros, zeros.detach())
    shift = logits.detach().amax(1).clamp_(min=lowest) if shift is None else shift
    columns, inside = _own_columns(targets, start, width)
    picked = logits.gather(1, columns).squeeze(1).where(inside, 0)
    shifted = logits - shift.unsqueeze(1)
    if targets.smoothing is None:
        zeros = torch.zeros_like(shift)
        return Terms(shift, shifted.exp_().sum(1), picked, zeros, zeros)
    weights = targets.smoothing[start : start + width]
    spread = (shifted * weights).sum(1)
    return Terms(shift, shifted.exp_().sum(1), picked, spread, weights.sum().expand_as(shift))


class _Facts(NamedTuple):
    targets: Targets
    functions: Sequence[Function]
    stand_ins: list[Tensor]
    product: "weakref.ref[Product]"

    def applied(self, logits: Tensor) -> Tensor:
        for function in self.functions:
            logits = function(logits)
        return logits


def _product(hidden: Tensor, weight: Tensor, bias: Tensor | None, part: slice) -> Tensor:
    return onednn.linear(hidden, weight[part], None if bias is None else bias[part])


class _Chunked(AddsInPlace):
    """`hidden` has the rows that count. The logits' stand-in gets a gradient only if somebody waits for it."""

    @staticmethod
    def forward(ctx: Any, facts: _Facts, hidden: Tensor, _: Tensor | None, bias: Tensor | None, weight: Tensor) -> Any:
        starts = chunk_starts(len(hidden), len(weight), hidden.device)
        room = max(weight.numel(), _ALWAYS_KEPT) if any(ctx.needs_input_grad) else -1
        kept = []
        for index, start in enumerate(starts):
            logits = _product(hidden, weight, bias, slice(start, start + starts.step))
            found = _chunk_terms(facts.applied(logits), facts.targets, start)
            if not index:  # small tensors that outlived their chunks would fragment the heap
                terms = Terms(*(each.new_empty(len(starts), len(each)) for each in found))
            for rows, each in zip(terms, found, strict=True):
                rows[index] = each
            if (room := room - logits.numel()) >= 0:
                kept.append(logits)
        ctx.facts, ctx.starts = facts, starts
        ctx.save_for_backward(hidden, bias, weight, terms.shift, *kept)
        ctx.mark_non_differentiable(terms.shift, terms.weight)
        return tuple(terms)

    @staticmethod
    def backward(ctx: Any, *given: Tensor) -> Any:
        hidden, bias, weight, shift, *kept = ctx.saved_tensors
        facts, starts, gradients = ctx.facts, ctx.starts, Terms(shift, *given[1:])
        if not graph_is_kept():
            del ctx.facts  # a loss that is kept must not keep the logits
        wanted = ctx.needs_input_grad
        leaf: Any = getattr(ctx, "adds_to", None)
        with torch.autocast(hidden.device.type, enabled=False):
            if torch.is_grad_enabled() or is_watched(facts.stand_ins):
                return None, *_by_autograd(facts, starts, gradients, hidden, bias, weight)
            adds = leaf is not None and leaf.grad is not None
            of_weight = leaf.grad if adds else torch.empty_like(weight) if wanted[4] else None
            of_hidden = _widened(torch.zeros_like(hidden)) if wanted[1] else None
            of_bias = torch.empty_like(bias) if wanted[3] else None
            for index, start in enumerate(starts):
                part = slice(start, start + starts.step)
                logits = kept[index] if index < len(kept) else _product(hidden, weight, bias, part)
                of_logits = _chunk_gradient(logits, facts, Terms(*(each[index] for each in gradients)), start)
                if of_hidden is not None:
                    onednn.add_product(of_hidden, of_logits, weight[part])
                if of_weight is not None:
                    onednn.outer_products(of_logits, hidden, of_weight[part], keep=adds)
                if of_bias is not None:
                    of_bias[part] = of_logits.sum(0)
        if leaf is not None:
            leaf.grad, of_weight = of_weight, None
        return None, of_hidden, None, of_bias, of_weight


def _chunk_gradient(logits: Tensor, facts: _Facts, gradients: Terms, start: int) -> Tensor:
    """`gradients` are those of the chunk's terms, but for the shift, which is the value."""
    with torch.set_grad_enabled(bool(facts.functions)):
        logits = logits.detach().requires_grad_(bool(facts.functions))
        final = _widened(facts.applied(logits))
    result = (final - gradients.shift.unsqueeze(1)).exp_().mul_(gradients.mass.unsqueeze(1))
    if width := logits.shape[1]:
        columns, inside = _own_columns(facts.targets, start, width)
        result.scatter_add_(1, columns, gradients.picked.where(inside, 0).unsqueeze(1))
    if facts.targets.smoothing is not None:
        result.addcmul_(gradients.spread.unsqueeze(1), facts.targets.smoothing[start : start + width])
    return torch.autograd.grad(final, logits, result)[0] if facts.functions else result.to(logits.dtype)


def _by_autograd(
    facts: _Facts, starts: range, gradients: Terms, hidden: Tensor, bias: Tensor | None, weight: Tensor
) -> list[Any]:
    """For a backward that is itself differentiated, and for logits whose gradient is wanted."""
    product, targets = facts.product(), facts.targets
    if product is not None and not product.is_computed:
        product.compute()  # they may yet be asked for, and must then be part of this backward's graph
    with torch.enable_grad():
        if is_filled(facts.stand_ins[-1]):
            if any(map(write_count, facts.stand_ins)):
                raise ShardwiseError(WRITTEN)
            whole = private_alias(facts.stand_ins[-1])
            inputs, logits = [None, whole, None, None], as_rows(whole, 1)
            logits = logits if targets.rows is None else logits.index_select(0, targets.rows)
        else:
            inputs, logits = (
                [hidden, None, bias, weight],
                facts.applied(torch.nn.functional.linear(hidden, weight, bias)),
            )
        parts = zip(starts, logits.split(starts.step, 1), gradients.shift, strict=True)
        chunks = [_chunk_terms(part, targets, start, shift) for start, part, shift in parts]
        pairs = zip(map(torch.stack, zip(*chunks, strict=True)), gradients, strict=True)
        terms, seeds = zip(*(pair for pair in pairs if pair[0].requires_grad), strict=True)
    return gradients_at(list(map(edge_of, inputs)), terms, seeds, retain=True)
