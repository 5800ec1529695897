import random
import signal
import threading
import time
import warnings

import numpy as np
import pytest
import torch
import torch.distributed as dist

import shardwise as sw
from shardwise import collectives
from shardwise.runtime.world import current


def draw():
    return torch.rand(1).item(), random.random(), np.random.randn()


def seed(value):
    torch.manual_seed(value)
    random.seed(value)
    np.random.seed(value)


def test_results_come_in_rank_order_and_each_rank_has_its_own_args():
    def work(rank, values):
        values += rank
        collectives.barrier()
        return sw.rank(), sw.world_size(), values.item(), dist.is_initialized()

    values = torch.tensor(10)
    assert sw.simulate(work, (values,), ranks=3) == [(rank, 3, 10 + rank, False) for rank in range(3)]
    assert values == 10


def test_each_rank_has_its_own_random_state_which_starts_as_the_callers():
    def work(rank):
        first = draw()
        collectives.barrier()
        second = draw()
        seed(rank)
        collectives.barrier()
        return first, second, draw()

    seed(7)
    results = sw.simulate(work, ranks=3)
    first, second = draw(), draw()
    for rank, result in enumerate(results):
        seed(rank)
        assert result == (first, second, draw())


def test_default_dtype_grad_mode_and_warning_filters_stay_with_their_rank():
    def work(rank):
        torch.set_default_dtype([torch.float64, torch.float16][rank])
        with warnings.catch_warnings(record=True) as caught, torch.set_grad_enabled(rank == 0):
            warnings.simplefilter(["always", "ignore"][rank])
            collectives.barrier()
            warnings.warn(f"from {rank}", stacklevel=1)
            collectives.barrier()
            state = torch.ones(1).dtype, torch.is_grad_enabled(), [str(each.message) for each in caught]
        warnings.simplefilter("error")
        return state

    filters = list(warnings.filters)
    assert sw.simulate(work, ranks=2) == [(torch.float64, True, ["from 0"]), (torch.float16, False, [])]
    assert (torch.get_default_dtype(), warnings.filters) == (torch.float32, filters)


def test_the_callers_warning_filters_reach_the_ranks():
    with pytest.warns(UserWarning, match="hello"):
        sw.simulate(lambda rank: warnings.warn("hello", stacklevel=1), ranks=2)
    with pytest.raises(sw.RankError, match="FallbackWarning"):
        sw.simulate(lambda rank: warnings.warn("slow", sw.FallbackWarning, stacklevel=1), ranks=2)


def test_ranks_take_turns_in_rank_order():
    order = []

    def work(rank):
        for _ in range(3):
            order.append(rank)
            collectives.barrier()

    sw.simulate(work, ranks=3)
    assert order == [0, 1, 2] * 3


def test_64_ranks_leave_no_thread():
    threads = threading.active_count()
    assert sw.simulate(lambda rank: collectives.all_reduce(torch.tensor(rank)).item(), ranks=64) == [2016] * 64
    assert threading.active_count() == threads


def test_a_rank_may_simulate_a_job_of_its_own():
    def work(rank):
        inner = sw.simulate(lambda _: collectives.all_reduce(torch.tensor(rank)).item(), ranks=3)
        return collectives.all_gather_object(inner[0])

    assert sw.simulate(work, ranks=2) == [[0, 3], [0, 3]]


def test_the_first_failure_is_named_and_its_peers_hear_of_it():
    heard = []

    def work(rank):
        if rank == 2:
            raise KeyError("lost")
        try:
            collectives.barrier()
        except sw.CollectiveError as error:
            heard.append(str(error))
            raise

    with pytest.raises(sw.RankError, match=r"(?s)rank 2 failed.*in work.*KeyError: 'lost'") as caught:
        sw.simulate(work, ranks=4)
    assert caught.value.rank == 2
    assert isinstance(caught.value.__cause__, KeyError)
    assert len(heard) == 2
    assert all("rank 2 raised KeyError" in message for message in heard)


def opposite_groups(rank):
    for group in ([[0, 1], [1, 0]], [[1, 0], [0, 1]])[rank]:
        collectives.barrier(group=group)


@pytest.mark.parametrize(
    ("work", "message"),
    [
        (lambda rank: collectives.recv(1 - rank), "deadlock.*recv from rank 1.*recv from rank 0"),
        (opposite_groups, r"deadlock.*group \[0, 1\].*group \[1, 0\]"),
        (lambda rank: rank or collectives.barrier(), "rank 1 has ended"),
        (lambda rank: rank and collectives.recv(0), "rank 0 has ended"),
        (lambda rank: collectives.recv(0) if rank else collectives.barrier(), "deadlock.*barrier.*recv"),
    ],
)
def test_a_wait_that_cannot_end_is_reported(work, message):
    with pytest.raises(sw.RankError, match=f"(?s)CollectiveError: {message}.*test_simulation.py:"):
        sw.simulate(work, ranks=2)


def test_sends_are_buffered_unless_told_to_block():
    def work(rank, blocking, ordered):
        current().fabric._blocking_sends = blocking
        early = collectives.recv(0) if ordered and rank else None
        collectives.send(rank + 1, 1 - rank)
        return early or collectives.recv(1 - rank)

    assert sw.simulate(work, (False, False), ranks=2) == sw.simulate(work, (True, True), ranks=2) == [2, 1]
    with pytest.raises(sw.RankError, match=r"(?s)deadlock.*send to rank 1.*send to rank 0"):
        sw.simulate(work, (True, False), ranks=2)


def test_ctrl_c_stops_a_busy_rank():
    def work(rank):
        if rank == 1:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            while True:
                time.sleep(0.01)
        collectives.barrier()

    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            sw.simulate(work, ranks=3)
    finally:
        signal.signal(signal.SIGINT, before)
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("rank ")]


def test_records_nest_and_hold_the_backward():
    def work(rank):
        x = torch.ones(4, 3, requires_grad=True)
        with sw.record() as outer:
            with sw.record() as inner:
                y = collectives.reduce_scatter(x)
            y.sum().backward()
        collectives.barrier()
        assert all(event.transport == "simulated" and event.seconds >= event.waited >= 0 for event in outer)
        return [[(event.op, event.nbytes) for event in log] for log in (inner, outer)]

    inner, outer = sw.simulate(work, ranks=2)[0]
    assert (inner, outer) == ([("reduce_scatter", 48)], [("reduce_scatter", 48), ("all_gather", 24)])


@pytest.mark.parametrize("start", ["simulate", "launch"])
@pytest.mark.parametrize(
    ("fn", "args", "ranks", "message"),
    [
        (print, (), 0, "at least one rank"),
        (print, (), 2.0, "number of ranks"),
        (None, (), 2, "function to run"),
        (print, torch.ones(2), 2, r"args=\(x,\)"),
        (print, (threading.Lock(),), 2, "inside the function"),
    ],
)
def test_bad_arguments(start, fn, args, ranks, message):
    with pytest.raises((ValueError, TypeError), match=message):
        getattr(sw, start)(fn, args, ranks=ranks)


def test_a_plain_script_is_a_world_of_one():
    sw.init()
    with sw.record() as log:
        collectives.send({"x": torch.ones(2)}, 0)
        assert collectives.all_reduce(collectives.recv(0)["x"], scale=3).tolist() == [3, 3]
    assert (sw.rank(), sw.world_size(), dist.is_initialized(), log) == (0, 1, False, [])
    with pytest.raises(sw.CollectiveError, match="deadlock"):
        collectives.recv(0)
