"""The Ulysses exchange of tokens for heads, for several tensors in one all-to-all."""

from collections.abc import Sequence

from torch import Tensor

from shardwise.tensor.redistribute import exchanged_all
from shardwise.tensor.redistribute_plan import Exchange
from shardwise.tensor.rules.attention import HEADS, TOKENS


def regrouped(shards: Sequence[Tensor], steps: Sequence[Exchange | None]) -> list[Tensor]:
    """The shards, which have one dtype, after their steps on one group. It is differentiable."""
    moving = {place: step for place, step in enumerate(steps) if step is not None}
    if not moving:
        return list(shards)
    # Models keep tokens before heads in memory, so exchanging in that order spares them a copy.
    swapped = [shards[place].transpose(HEADS, TOKENS) for place in moving]
    moved = dict(zip(moving, exchanged_all(swapped, list(moving.values()), shards[0].device, fused=True), strict=True))
    return [moved[place].transpose(HEADS, TOKENS) if place in moved else shard for place, shard in enumerate(shards)]
