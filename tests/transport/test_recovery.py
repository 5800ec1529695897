"""An exception in a recovering block reaches all its ranks, and their next calls are right."""

import time

import pytest
import torch

import shardwise as sw
from shardwise import collectives
from shardwise.runtime.world import current


class Picky(LookupError):
    def __init__(self, first, second):
        super().__init__(f"{first} and {second}")


def step(rank, value, fail_at=None, length=3):
    """Messages around a ring, and collectives on pairs and on everyone. `fail_at` is a rank and a place."""
    world = current()
    pair = sorted([rank, rank ^ 1]) if rank ^ 1 < world.size else [rank]
    after, before = (rank + 1) % world.size, (rank - 1) % world.size

    def place(number):
        if fail_at == (rank, number):
            raise torch.OutOfMemoryError("no room")

    with world.everyone.recovering():
        place(0)
        for offset in range(2):
            collectives.send(torch.full((length,), value + offset), after)
        place(1)
        assert (collectives.recv(before) == value).all()
        x = torch.full((length,), value, requires_grad=True)
        with world.group(tuple(pair)).recovering():
            hooked = x * 1
            hooked.register_hook(lambda _: place(3))
            gathered = collectives.all_gather(collectives.all_reduce(hooked, group=pair), sizes=[length] * world.size)
            place(2)
            gathered.sum().backward()
        assert (x.grad == len(pair) * world.size).all()
        assert (collectives.recv(before) == value + 1).all()
        assert collectives.all_reduce(torch.tensor(value)) == value * world.size


def fail_everywhere(rank, length=3):
    size = sw.world_size()
    for place in range(4):
        failing = (place + 1) % size
        with pytest.raises(torch.OutOfMemoryError) as caught:
            step(rank, 1.0 + place, (failing, place), length)
        assert str(caught.value) == (
            "no room" if rank == failing else f"rank {failing} raised OutOfMemoryError: no room"
        )
        if place % 2:
            assert collectives.all_reduce(torch.ones(1)) == size
            step(rank, 10.0 + place, None, length)


def disagree(rank):
    everyone = current().everyone
    with pytest.raises(sw.CollectiveError, match="disagree on call"), everyone.recovering():
        if rank < 2:
            collectives.all_reduce(torch.ones(1 + rank), group=[0, 1])
        everyone.barrier()
    step(rank, 1.0)


def fail_too_late(rank):
    everyone = current().everyone
    try:
        with everyone.recovering():
            if rank == 1:
                collectives.recv(0)
                raise KeyError("late")
    except KeyError:
        pass
    if rank == 0:
        collectives.send("I have left", 1)
    for _ in range(2):
        with pytest.raises(sw.CollectiveError, match=r"(?s)rank 1 raised KeyError.*had already finished"):
            step(rank, 1.0)


@pytest.mark.parametrize("ranks", [2, 3, 4])
def test_all_ranks_raise_and_the_next_step_is_right(ranks):
    sw.simulate(fail_everywhere, ranks=ranks)


def test_a_disagreement_keeps_its_message():
    sw.simulate(disagree, ranks=3)


def test_a_failure_after_a_member_has_left_is_an_error_for_good():
    sw.simulate(fail_too_late, ranks=2)


def test_a_block_without_a_failure_makes_no_call():
    def job(rank):
        with sw.record() as events, current().everyone.recovering():
            pass
        return events

    assert sw.simulate(job, ranks=2) == [[], []]


@pytest.mark.parametrize(("error", "kind"), [(Picky(1, 2), LookupError), (StopIteration(), StopIteration)])
def test_the_others_raise_the_nearest_class_even_if_they_swallow_the_interruption(error, kind):
    def job(rank):
        with pytest.raises(kind) as caught, current().everyone.recovering():
            if rank:
                raise error
            with pytest.raises(sw.CollectiveError):
                collectives.barrier()
        return type(caught.value)

    assert sw.simulate(job, ranks=2) == [kind, type(error)]


def test_an_uncaught_failure_is_reported_for_its_own_rank():
    with pytest.raises(sw.RankError, match="no room") as caught:
        sw.simulate(step, (1.0, (2, 2)), ranks=3)
    assert caught.value.rank == 2


def in_processes(rank, checked):
    fail_everywhere(rank, length=200_000)
    if checked:
        disagree(rank)
    if network := current().fabric._job._network:
        deadline = time.monotonic() + 20
        while lanes := [lane for lane in list(network.lanes._lanes) if lane not in ("courier", network.board)]:
            assert time.monotonic() < deadline, lanes
            time.sleep(0.01)
    collectives.barrier()
    fail_too_late(rank)


@pytest.mark.slow
@pytest.mark.parametrize(("transport", "check"), [("shm", "1"), ("gloo", "1"), ("gloo", "0")])
def test_processes_recover(transport, check, monkeypatch):
    monkeypatch.setenv("SHARDWISE_TRANSPORT", transport)
    monkeypatch.setenv("SHARDWISE_SINGLE_COPY", "1")
    monkeypatch.setenv("SHARDWISE_CHECK", check)
    sw.launch(in_processes, (check == "1",), ranks=3, timeout=30)
