from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
import torch.distributed as dist

import shardwise as sw
from shardwise.transport.nccl import Communicators
from shardwise.transport.rendezvous import collect, fresh_store, publish


def meet(store, word, present=(0, 1, 2)):
    def join(rank):
        fresh = fresh_store(store, range(3), rank)
        publish(fresh, "word", rank, word)
        return list(collect(fresh, "word", range(3), rank).values())

    with ThreadPoolExecutor(3) as pool:
        return list(pool.map(join, present))


def test_a_job_sees_nothing_of_earlier_ones_however_they_ended():
    store = dist.HashStore()
    assert meet(store, "first") == [["first"] * 3] * 3
    store.set_timeout(timedelta(seconds=0.05))
    for present, late in [((0,), "ranks 1, 2"), ((2,), "rank 0"), ((0, 1), r"ranks? [1, ]*2")]:
        with pytest.raises(sw.CollectiveError, match=f"waiting for {late}"):
            meet(store, "lost", present)
    store.set_timeout(timedelta(seconds=60))
    assert meet(store, "last") == [["last"] * 3] * 3


def test_keys_stay_short_in_a_large_group(monkeypatch):
    store, ranks = dist.HashStore(), tuple(range(4096))
    monkeypatch.setattr(dist, "ProcessGroupNCCL", lambda store, *_: store.set("id", ""), raising=False)
    Communicators(store, 0, 1).get(ranks, 0, ranks)
    assert [len(key) < 32 for key in store.list_keys()] == [True]
