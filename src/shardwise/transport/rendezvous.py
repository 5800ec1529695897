"""How ranks find each other through a store, before they have any other connection."""

import pickle
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch.distributed as dist

from shardwise.transport import calls


def fresh_store(store: dist.Store, ranks: Sequence[int], rank: int) -> dist.Store:
    """A part of `store` that no earlier job has used. All of `ranks` call this together.

    A store outlives the ranks that torchrun restarts, with their addresses in it. The count of restarts cannot name the
    new part, since it differs between hosts, nor can a count of arrivals, since a job may fail while its ranks arrive.
    So each rank draws a ticket, and the first rank answers every ticket with a name that it has just drawn itself.
    """
    desk = dist.PrefixStore("shardwise", store)
    if rank != ranks[0]:
        key = f"answer/{desk.add('tickets', 1)}"
        _wait(desk, {ranks[0]: key}, rank)
        fresh = dist.PrefixStore(desk.get(key).decode(), desk)
        fresh.set(f"present/{rank}", "")
        return fresh

    name, answered = str(desk.add("jobs", 1)), 0

    def answer() -> None:
        nonlocal answered
        first, answered = answered + 1, desk.add("tickets", 0)
        for ticket in range(first, answered + 1):
            desk.set(f"answer/{ticket}", name)

    fresh = dist.PrefixStore(name, desk)
    _wait(fresh, {peer: f"present/{peer}" for peer in ranks[1:]}, rank, answer)
    return fresh


def publish(store: dist.Store, name: str, rank: int, value: object) -> None:
    store.set(f"{name}/{rank}", pickle.dumps(value))  # type: ignore[arg-type]


def collect(store: dist.Store, name: str, ranks: Sequence[int], rank: int) -> dict[int, Any]:
    """What each of `ranks` has published as `name`, once they all have."""
    keys = {peer: f"{name}/{peer}" for peer in ranks}
    _wait(store, keys, rank)
    return dict(zip(ranks, map(pickle.loads, store.multi_get(list(keys.values()))), strict=True))


def _wait(store: dist.Store, keys: Mapping[int, str], rank: int, meanwhile: Callable[[], None] = lambda: None) -> None:
    """The store's own wait ignores Ctrl-C, and does not say for whom it waits."""
    start, patience = time.monotonic(), store.timeout.total_seconds()  # type: ignore[attr-defined]
    while keys and not store.check(list(keys.values())):
        meanwhile()
        waited = time.monotonic() - start
        if waited > patience:
            late = [peer for peer, key in keys.items() if not store.check([key])]
            site = calls.Site("joining the job", calls.user_line(), tuple(sorted({rank, *keys})), tuple(late))
            raise calls.timed_out(patience, {rank: site}, late)
        time.sleep(min(0.001 + waited / 10, 0.1))
