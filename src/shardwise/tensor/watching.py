"""Lets a training step see every op of its rank. `training/microbatching/watch.py` has the one kind of watch."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from shardwise._torch.tensors import Function
from shardwise.runtime.world import World, joined

WATCHES: dict[World | None, Any] = {}
"""While this is empty, the dispatch need not look for one."""


def active_watch() -> Any:
    return WATCHES.get(joined()) if WATCHES else None


@contextmanager
def watching(world: World, watch: Any) -> Iterator[None]:
    outer, WATCHES[world] = WATCHES.get(world), watch
    try:
        yield
    finally:
        if outer is None:
            del WATCHES[world]
        else:
            WATCHES[world] = outer


def shows_shards(function: Function) -> Function:
    """For a function that gives out shards or takes placements. It never sees the axis of microbatches."""
    vars(function)["shows_shards"] = True

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        watch = active_watch()
        return function(*args, **kwargs) if watch is None else watch.call(function, args, kwargs, timeless=True)

    return call  # type: ignore[return-value]
