import doctest
import itertools
import pickle
from collections import deque

import pytest

from shardwise.pipelining import Schedule, make_schedule
from shardwise.pipelining import schedule as schedule_module
from shardwise.pipelining.named_schedules import SCHEDULES
from shardwise.pipelining.transfers import peer_stage, with_transfers

# name: (idle time of a rank, peak microbatches) as published, with F, I and W each 1 long, for p ranks and m >= 2p.
PUBLISHED = {
    "gpipe": lambda p, m: (3 * (p - 1), m),
    "1f1b": lambda p, m: (3 * (p - 1), p),
    "interleaved-1f1b": lambda p, m: (3 * (p - 1), 3 * p - 1),
    "looped-bfs": lambda p, m: (3 * (p - 1), 2 * m),
    "zero-bubble": lambda p, m: (p - 1, p),
    "interleaved-zero-bubble": lambda p, m: (p - 1, 2 * p),
    "zbv": lambda p, m: (p - 1, 2 * p),
    "dualpipe-v": lambda p, m: (p - 1, 2 * p + 1),  # half the published time: a forward is sent without its backward
}


def idle_time(schedule):
    work = 3 * schedule.microbatches * schedule.stages // schedule.ranks
    return round(work / (1 - schedule.idle_fraction)) - work


def run_with_blocking_sends(schedule, forward_only=False):
    """Plays the lists: a send needs its peer to stand at a receive, and the two must mean the same message."""
    rows = with_transfers(schedule, forward_only)
    wanted = [[a for a in row if a.kind == "F" or not forward_only] for row in schedule.actions]
    assert [[a for a in row if len(a.kind) == 1] for row in rows] == wanted
    queues = [deque(row) for row in rows]
    held = [set() for _ in rows]
    while any(queues):
        left = sum(map(len, queues))
        for rank, queue in enumerate(queues):
            while queue and not queue[0].kind.startswith("recv"):
                kind, stage, microbatch = queue[0]
                if kind.startswith("send"):
                    target = peer_stage(queue[0])
                    peer = schedule.rank_of(target)
                    assert peer != rank
                    theirs = queues[peer][0]
                    if not theirs.kind.startswith("recv") or schedule.rank_of(peer_stage(theirs)) != rank:
                        break
                    assert queues[peer].popleft() == (f"recv_{kind[-1]}", target, microbatch)
                    held[rank].remove((kind[-1], stage, microbatch))
                    held[peer].add((kind[-1], stage, microbatch))
                elif kind != "W":
                    way, source = ("F", stage - 1) if kind == "F" else ("B", stage + 1)
                    assert not 0 <= source < schedule.stages or (way, source, microbatch) in held[rank]
                    held[rank].add((way, stage, microbatch))
                queue.popleft()
        assert sum(map(len, queues)) < left, f"{schedule!r} is stuck at {[queue[0] for queue in queues if queue]}"


@pytest.mark.parametrize("name", SCHEDULES)
def test_every_size_finishes_when_sends_block_and_meets_its_bound(name):
    for ranks, microbatches in itertools.product(range(1, 9), range(1, 33)):
        schedule = make_schedule(name, ranks, microbatches)
        assert (schedule.name, schedule.ranks, schedule.microbatches) == (name, ranks, microbatches)
        run_with_blocking_sends(schedule)
        idle, peak = PUBLISHED[name](ranks, microbatches)
        if microbatches >= (2 * ranks if name in ("zbv", "dualpipe-v") else ranks):
            assert idle_time(schedule) <= idle, schedule
        if not name.startswith("interleaved") or microbatches % ranks == 0:
            assert schedule.peak_microbatches <= peak, schedule


@pytest.mark.parametrize("name", SCHEDULES)
def test_published_figures_exactly(name):
    schedule = make_schedule(name, 4, 12)
    assert (idle_time(schedule), schedule.peak_microbatches) == PUBLISHED[name](4, 12)


@pytest.mark.parametrize("name", ["interleaved-1f1b", "looped-bfs", "interleaved-zero-bubble"])
def test_any_number_of_stages_per_rank(name):
    for ranks, microbatches, each in itertools.product((1, 2, 3, 5), (1, 2, 4, 7, 11), (1, 3, 4)):
        schedule = make_schedule(name, ranks, microbatches, each)
        assert schedule.stages_of(0) == tuple(range(0, ranks * each, ranks))
        run_with_blocking_sends(schedule)


@pytest.mark.parametrize("name", SCHEDULES)
def test_first_microbatches_and_forward_only(name):
    for count in range(1, 8):
        schedule = make_schedule(name, 3, 7).first(count)
        assert schedule.microbatches == count
        run_with_blocking_sends(schedule)
        run_with_blocking_sends(schedule, forward_only=True)


def test_known_orders():
    assert make_schedule("1f1b", 2, 2) == Schedule.parse("0F0 0F1 0B0 0B1\n1F0 1B0 1F1 1B1")
    assert make_schedule("gpipe", 2, 2) == Schedule.parse("0F0 0F1 0B0 0B1\n1F0 1F1 1B0 1B1")
    assert make_schedule("zero-bubble", 2, 2) == Schedule.parse("0F0 0F1 0I0 0W0 0I1 0W1\n1F0 1I0 1F1 1I1 1W0 1W1")
    assert [make_schedule("zbv", 3, 6).rank_of(stage) for stage in range(6)] == [0, 1, 2, 2, 1, 0]
    assert make_schedule("1f1b", 4, 8).idle_fraction == 3 / 11


def test_written_schedule_may_take_microbatches_in_any_order():
    run_with_blocking_sends(Schedule.parse("\n  0F1,0F0,0B0,0I1,0W1\n\n  1F0 1F1 1B1 1I0 1W0\n"))


@pytest.mark.parametrize("name", SCHEDULES)
def test_drawing_and_pickle_read_back(name):
    schedule = make_schedule(name, 11, 12)
    assert Schedule.parse(str(schedule)) == schedule == pickle.loads(pickle.dumps(schedule))


def test_docstring_drawing():
    assert doctest.testmod(schedule_module) == (0, 1)


def test_deadlock_names_the_circle_only():
    with pytest.raises(ValueError, match="deadlock") as caught:
        Schedule.parse("0F0 0F1 0B0 0B1\n1F0 1B0 1F1 1B1\n2F0 2F1 2B0 2B1")
    assert str(caught.value).splitlines()[1:-1] == [
        "  rank 1: 1B0 waits for 2B0, which rank 2 runs after 2F1",
        "  rank 2: 2F1 waits for 1F1, which rank 1 runs after 1B0",
    ]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "a line of actions for each rank"),
        ("0F0 0X0", "Cannot read the action '0X0'"),
        ("0F0", "has 0F0 for stage 0 and microbatch 0"),
        ("0F0 0I0", "both 0I0 and 0W0"),
        ("0F0 0B0 0W0", "has 0F0 0B0 0W0"),
        ("0F0 0F0 0B0", "has 0F0 0F0 0B0"),
        ("0F1 0B1", "no action for stage 0 and microbatch 0"),
        ("0F0 0B0\n2F0 2B0", "no action for stage 1"),
        ("0F0\n0B0", "Stage 0 is on rank 0, but rank 1 has 0B0"),
        ("0B0 0F0", "0B0 waits for 0F0"),
        ("0F0 0W0 0I0", "0W0 waits for 0I0"),
    ],
)
def test_bad_written_schedules(text, message):
    with pytest.raises(ValueError, match=message):
        Schedule.parse(text)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("1F1", 2, 4), "Choose one of gpipe, 1f1b"),
        (("1f1b", 0, 4), "ranks must be a positive integer"),
        (("1f1b", 2, 2.0), "microbatches must be a positive integer"),
        (("1f1b", 2, 4, 2), "Use interleaved-1f1b"),
        (("zbv", 2, 4, 3), "needs stages_per_rank=2"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(ValueError, match=message):
        make_schedule(*arguments)
