"""Each ordinary mistake ends in an error that names the ranks, their calls and their lines."""

import functools
import os
import re
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist

import shardwise as sw
from shardwise import collectives
from shardwise.runtime.world import current
from tests.transport.ranks import failure, use_backend

LINE = r"test_diagnosis\.py:\d+"


def ones(*shape, dtype=torch.float32):
    return torch.ones(shape, dtype=dtype)


def own_disagreements(rank):
    c = collectives
    return {
        r"all_reduce.*\n.*barrier": lambda: c.barrier() if rank else c.all_reduce(ones(3)),
        r"all_gather.*\n.*all_to_all": lambda: c.all_to_all(ones(2)) if rank else c.all_gather(ones(2)),
        r"\[3\].*\n.*\[900000\]": lambda: c.all_reduce(ones(900_000 if rank else 3)),
        r"\[2, 3\].*\n.*\[3, 2\]": lambda: c.all_reduce(ones(2 + rank, 3 - rank)),
        r"float32.*\n.*int32": lambda: c.all_reduce(ones(3, dtype=torch.int32 if rank else torch.float32)),
        r"sum.*\n.*max": lambda: c.all_reduce(ones(3), "max" if rank else "sum"),
        r"root=0.*\n.*root=1": lambda: c.broadcast(ones(3), rank),
        r"(?s)Tensor 7 of the list": lambda: c.all_reduce([ones(1)] * 7 + [ones(1 + rank)]),
    }


def backend_disagreements(rank):
    x, turned = ones(3), ones(2 + rank, 3 - rank)
    return {
        r"all_reduce.*\n.*barrier": lambda: dist.barrier() if rank else dist.all_reduce(x),
        r"\[3\].*\n.*\[900000\]": lambda: dist.all_reduce(ones(900_000 if rank else 3), async_op=True).wait(),
        r"all_reduce.*\[2, 3\].*\n.*\[3, 2\]": lambda: dist.all_reduce(turned),
        r"all_gather.*\[2, 3\].*\n.*\[3, 2\]": lambda: dist.all_gather([turned.clone(), turned.clone()], turned),
        r"all_gather.*\[3\].*\n.*\[4\]": lambda: dist.all_gather_single(ones(6 + 2 * rank), ones(3 + rank)),
        r"all_gather.*\[5\].*\n.*\[6\]": lambda: dist.all_gather_into_tensor(ones(10 + 2 * rank), ones(5 + rank)),
        r"float32.*\n.*int32": lambda: dist.all_reduce(x.int() if rank else x),
        r"sum.*\n.*max": lambda: dist.all_reduce(x, dist.ReduceOp.MAX if rank else dist.ReduceOp.SUM),
        r"root=0.*\n.*root=1": lambda: dist.broadcast(x, rank),
        r"Rank 0 sends 2 elements to rank 1, which expects 1": lambda: (
            dist.all_to_all_single(ones(2), x, [1, 1], [[1, 2], [1, 1]][rank])
            if rank == 0
            else dist.all_to_all_single(ones(2), ones(2))
        ),
        r"Rank 1 sends \[4\] torch.float32": lambda: dist.gather(ones(3 + rank), None if rank else [x, x]),
    }


def assert_names_both(text, pattern):
    assert re.search(pattern, text), text
    assert re.search(rf"rank 0: .*{LINE}.*\n +rank 1: .*{LINE}", text), text


def mistakes(rank, folder):
    use_backend(folder)
    pool = ThreadPoolExecutor()
    pool.submit(int).result()  # its idle thread does not hide a deadlock
    for pattern, call in [*own_disagreements(rank).items(), *backend_disagreements(rank).items()]:
        assert_names_both(failure(call), pattern)
        assert collectives.all_reduce(ones(1)) == 2  # the groups are still fit for use
        dist.barrier()

    for _ in range(2):  # a call's line is exact, also when its function has made calls before
        collectives.barrier()
        with pytest.raises(sw.CollectiveError) as caught:
            collectives.barrier(rank)
        assert str(caught.value).count(f"test_diagnosis.py:{caught.tb.tb_lineno}\n") == 2

    if rank == 0:
        dist.send(ones(3), 1)
    else:
        assert_names_both(failure(lambda: dist.recv(ones(4), 0)), r"send to rank 1 float32\[3\].*\n.*float32\[4\]")

    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
    text = failure(lambda: dist.barrier() if rank else model(ones(2)).sum().backward())
    assert_names_both(text, r"all_reduce.*\n.*barrier")

    first, second, third, meeting = (dist.new_group() for _ in range(4))
    both_receive, both_reduce = r"recv from rank 1.*\n.*recv from rank 0", r"all_reduce.*\n.*all_reduce"
    for pattern, call in [
        (both_receive, lambda: collectives.recv(1 - rank, group=[0, 1])),
        (both_receive, lambda: dist.recv(ones(1), 1 - rank)),
        (both_reduce, lambda: dist.all_reduce(ones(1), group=[first, second][rank])),
        (r"barrier.*\n.*barrier", lambda: dist.barrier(third) if rank else collectives.barrier(group=[1, 0])),
    ]:
        dist.barrier(meeting)
        text = failure(call)
        assert text.startswith("deadlock")
        assert_names_both(text, pattern)
    assert "can no longer be used" in failure(lambda: dist.barrier([first, second][rank]))
    dist.barrier(meeting)
    return True


@pytest.mark.parametrize("transport", ["shm", "gloo"])
def test_disagreements_and_deadlocks(transport, tmp_path, monkeypatch):
    monkeypatch.setenv("SHARDWISE_TRANSPORT", transport)
    assert sw.launch(mistakes, (tmp_path,)) == [True, True]


def slow_and_stopped(rank, folder):
    use_backend(folder, timeout=2.5)
    pids = collectives.all_gather_object(os.getpid())
    ring, meeting = dist.new_group(), dist.new_group()

    # Rank 0 waits for rank 1, which waits for rank 2, which is merely slow.
    cpu = time.process_time()
    if rank == 2:
        time.sleep(1.8)
    else:
        dist.recv(ones(1), rank + 1)
    if rank > 0:
        dist.send(ones(1), rank - 1)
    assert time.process_time() - cpu < 0.15

    dist.barrier(meeting)
    text = failure(lambda: dist.recv(ones(1), (rank + 1) % 3, group=ring))
    assert text.startswith("deadlock: ranks 0, 1, 2")

    dist.barrier(meeting)
    if rank == 2:
        os.kill(os.getpid(), signal.SIGSTOP)
        return failure(lambda: dist.all_reduce(ones(3_000_000)))
    text = failure(lambda: dist.all_reduce(ones(3_000_000)))
    if rank == 0:
        dist.recv(ones(1), 1, group=meeting)
        os.kill(pids[2], signal.SIGCONT)
    else:
        dist.send(ones(1), 0, group=meeting)
    return text


def test_a_slow_peer_costs_nothing_and_a_stopped_one_is_named(tmp_path):
    first, second, stopped = sw.launch(slow_and_stopped, (tmp_path,), ranks=3)
    for text in (first, second):
        assert "timed out after 2.5 s of waiting for rank 2" in text and re.search(LINE, text)
    assert "timed out after 2.5 s of waiting for rank 2" in stopped or "has exited" in stopped


def interrupted(rank, repeated):
    """Rank 0 has lent its tensor by then, or sent a part of the longer one. Rank 1 must not take what is left."""
    out = ones(2_000_000) if repeated else None
    gather = functools.partial(collectives.all_gather, ones(1_000_000 if repeated else 3_000_000), out=out)
    if repeated:  # and the signal comes just as the core hands the wait to Python
        gather()
        out.zero_()
        if rank == 0:
            current().everyone.channel.finish_repeat = lambda *held: time.sleep(10)
    if rank == 0:
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        signal.setitimer(signal.ITIMER_REAL, 0.3)
        with pytest.raises(KeyboardInterrupt) as _kept:  # its traceback holds the call for as long as a handler would
            gather()
        collectives.barrier(group=[1, 0])
        text = failure(gather if repeated else collectives.barrier)
    else:
        collectives.barrier(group=[1, 0])
        text = failure(gather)
    collectives.barrier(group=[1, 0])
    assert not (repeated and rank == 0 and out.any())
    return text


@pytest.mark.parametrize("repeated", [False, True])
def test_ctrl_c_interrupts_a_wait_and_the_peer_is_told(repeated, monkeypatch):
    monkeypatch.setenv("SHARDWISE_SINGLE_COPY", "1")
    own, peers = sw.launch(interrupted, (repeated,))
    assert "can no longer be used" in own and "KeyboardInterrupt" in own
    assert "rank 0 has given up on this group (KeyboardInterrupt)" in peers
