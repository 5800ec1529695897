"""Exchanges tokens for heads, for several tensors in one all-to-all. What stays on a rank is copied only once."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardwise.tensor.layout import contiguous_strides
from shardwise.tensor.redistribute import land
from shardwise.tensor.redistribute_plan import Exchange, Side
from shardwise.tensor.rules.attention import HEADS, TOKENS


def regrouped(shards: Sequence[Tensor], steps: Sequence[Exchange | None]) -> list[Tensor]:
    """The shards, which have one dtype, after their steps on one group. It is differentiable."""
    moving = {place: step for place, step in enumerate(steps) if step is not None}
    if not moving:
        return list(shards)
    # Models keep tokens before heads in memory, so exchanging in that order spares them a copy.
    swapped = [shards[place].transpose(HEADS, TOKENS) for place in moving]
    moved = dict(zip(moving, _run(swapped, list(moving.values())), strict=True))
    return [moved[place].transpose(HEADS, TOKENS) if place in moved else shard for place, shard in enumerate(shards)]


def _run(shards: Sequence[Tensor], steps: Sequence[Exchange]) -> Sequence[Tensor]:
    if torch.is_grad_enabled() and any(shard.requires_grad for shard in shards):
        return _Regrouping.apply(steps, *shards)
    return _exchange(shards, steps)


class _Regrouping(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, steps: Sequence[Exchange], *shards: Tensor) -> tuple[Tensor, ...]:
        results = _exchange(shards, steps)
        ctx.steps = {place: step for place, step in enumerate(steps) if shards[place].requires_grad}
        ctx.mark_non_differentiable(*(result for place, result in enumerate(results) if place not in ctx.steps))
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        back = _run([grads[place] for place in ctx.steps], [step.transposed() for step in ctx.steps.values()])
        return None, *map(dict(zip(ctx.steps, back, strict=True)).get, range(len(grads)))


def _exchange(shards: Sequence[Tensor], steps: Sequence[Exchange]) -> list[Tensor]:
    if shards[0].is_meta:
        return [shards[0].new_empty(step.target.shape) for step in steps]
    arrived = _swap(shards, steps)
    results = []
    for place, (_, _, _, target, _) in enumerate(steps):
        results.append(result := (shards[0].new_empty if target.exact else shards[0].new_zeros)(target.shape))
        for member, part in enumerate(target.parts):
            if part is not None:
                land(arrived[member, place], result, part, target)
    return results


def _swap(shards: Sequence[Tensor], steps: Sequence[Exchange]) -> dict[tuple[int, int], Tensor]:
    """This rank's shares, by the member that held them and the place of the shard."""
    group = steps[0].group
    assert group is not None
    sent = _buffer(shards[0], [step.source for step in steps], group.index)
    received = _buffer(shards[0], [step.target for step in steps], group.index)
    for place, (shard, step) in enumerate(zip(shards, steps, strict=True)):
        for member, part in enumerate(step.source.parts):
            if part is not None and member == group.index:
                received.shares[member, place] = shard[part.where]
            elif part is not None:
                sent.shares[member, place].copy_(shard[part.where])
    note = ", ".join([step.note for step in steps])
    group.all_to_all(sent.flat, received.flat, sent.counts, received.counts, note)
    return received.shares


class _Buffer(NamedTuple):
    flat: Tensor
    counts: list[int]  # by member
    shares: dict[tuple[int, int], Tensor]  # views, by member and side


def _buffer(like: Tensor, sides: Sequence[Side], own: int) -> _Buffer:
    """Room for the parts of all members but `own`."""
    counts = [sum(column) for column in zip(*[side.counts for side in sides], strict=True)]
    counts[own] = 0
    flat, shares, start = like.new_empty(sum(counts)), {}, 0
    for member in range(len(counts)):
        for place, side in enumerate(sides):
            if member != own and (part := side.parts[member]) is not None:
                shares[member, place] = flat.as_strided(part.shape, contiguous_strides(part.shape), start)
                start += side.counts[member]
    return _Buffer(flat, counts, shares)
