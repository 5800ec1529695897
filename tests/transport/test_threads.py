"""Threads that share a group are stopped before a wrong sum, and a long wait says whom it is for."""

import contextlib
import io
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import shardwise as sw
from shardwise import collectives
from shardwise.runtime.world import current
from shardwise.transport import channel


def total(value):
    x = torch.tensor([value])
    return collectives.all_reduce(x, out=x).item()


def outcomes(order):
    """Two threads sum 1 and 10. They take turns in `order`, or else both start at once."""
    turns, found = [threading.Event(), threading.Event()], [None, None]

    def work(index):
        turns[index].wait()
        try:
            found[index] = {total(10.0**index) for _ in range(1 if order else 200)}
        except sw.CollectiveError as error:
            found[index] = str(error)

    threads = [threading.Thread(target=work, args=(index,)) for index in range(2)]
    for thread in threads:
        thread.start()
    for index in order or range(2):
        turns[index].set()
        if order:
            threads[index].join()
    for thread in threads:
        thread.join()
    return found


def with_threads(rank):
    assert total(1.0) == 2
    with ThreadPoolExecutor(2) as pool:  # as a server's first rank does
        for _ in range(3):
            assert (total(1.0) if rank else pool.submit(total, 1.0).result()) == 2
            assert pool.submit(total, 2.0).result() == 4
            assert total(3.0) == 6
    assert outcomes([1, 0]) == [{2}, {20}]

    channel._REPORT_AFTER = 0.3
    with contextlib.redirect_stderr(io.StringIO()) as said:
        time.sleep(2 * rank)
        collectives.barrier()
    assert said.getvalue().count("rank 0 has waited 0.3 s for rank 1, in barrier") == 1 - rank

    for order in ([rank, 1 - rank], None):
        with contextlib.suppress(KeyError), current().everyone.recovering():  # for a fresh group afterwards
            found = outcomes(order)
            assert all(isinstance(each, str) or each == {2 * 10**index} for index, each in enumerate(found)), found
            assert not order or any("two threads use group [0, 1]" in each for each in found), found
            raise KeyError


@pytest.mark.slow
@pytest.mark.parametrize("transport", ["shm", "gloo"])
def test_threads_and_long_waits(transport, monkeypatch):
    monkeypatch.setenv("SHARDWISE_TRANSPORT", transport)
    sw.launch(with_threads, ranks=2, timeout=20)


def test_only_a_simulated_ranks_own_thread_communicates():
    def job(rank):
        with ThreadPoolExecutor(1) as pool:
            pool.submit(current().everyone.barrier).result()

    with pytest.raises(sw.RankError, match="a second thread of rank 0 called barrier"):
        sw.simulate(job, ranks=2)
