"""Where a random op's key comes from, and which rows of the whole batch a microbatch holds."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch

from shardwise.mesh import DeviceMesh
from shardwise.runtime.world import current


class Scope(NamedTuple):
    next_key: Callable[[], int]
    rows: tuple[int, ...] | None  # each row's index in the whole batch; None for the whole batch itself
    total_rows: int


def draw_key(generator: torch.Generator | None = None) -> int:
    """The next key from torch's generator, so that `manual_seed` and recomputation work as usual."""
    return int(torch.randint(1 << 62, (), generator=generator, device="cpu" if generator is None else generator.device))


def next_key(mesh: DeviceMesh, generator: torch.Generator | None = None) -> int:
    """The key of the next random op. All ranks take the first one's, so they may have been seeded differently."""
    active = scope_of(mesh)
    if active is not None and generator is None:
        return active.next_key()
    key = draw_key(generator)
    if mesh._coordinate is None:
        return key
    keys = mesh._group(tuple(range(mesh.ndim))).exchange(key.to_bytes(8, "little"), "random_key")
    return int.from_bytes(keys[0], "little")


def scope_of(mesh: DeviceMesh) -> Scope | None:
    return mesh._world.state.get(Scope)


@contextlib.contextmanager
def scope(next_key: Callable[[], int], rows: Sequence[int] | None, total_rows: int) -> Iterator[None]:
    """Takes this rank's keys from `next_key` and counts in the whole batch, so that microbatches change nothing."""
    state = current().state
    outer = state.get(Scope)
    whole = rows is None or list(rows) == list(range(total_rows))
    state[Scope] = Scope(next_key, None if whole or rows is None else tuple(rows), total_rows)
    try:
        yield
    finally:
        state[Scope] = outer
