"""The named schedules.

A function gives one rank's order as phases, each a pattern and how often to repeat it. A letter in a pattern takes the
next pass of that kind from a queue, and is skipped once the queue is empty. W finishes the oldest unfinished I.
"""

import itertools
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from shardwise.pipelining.actions import Action
from shardwise.pipelining.schedule import Schedule

Phases = list[tuple[int, str]]


class _Rank(NamedTuple):
    """One rank's place in a pipeline."""

    rank: int
    ranks: int
    microbatches: int
    stages_per_rank: int

    @property
    def after(self) -> int:
        """The number of ranks after this one."""
        return self.ranks - 1 - self.rank

    @property
    def passes(self) -> int:
        return self.microbatches * self.stages_per_rank


def _forwards_first(own: _Rank, group: int) -> Phases:
    """GPipe, and with several stages a rank the breadth-first schedule of Lamy-Poirier."""
    return [(own.passes, "F"), (own.passes, "B")]


def _one_forward_one_backward(own: _Rank, group: int) -> Phases:
    """1F1B, and with several stages a rank the interleaved schedule of Narayanan et al."""
    slack = 1 if own.stages_per_rank == 1 else 2
    return [((own.stages_per_rank - 1) * group + slack * own.after, "F"), (own.passes, "F B")]


def _zero_bubble(own: _Rank, group: int) -> Phases:
    """ZB-H1 of Qi et al.: 1F1B in which rank r defers r weight passes, to fill the bubble at the end."""
    ahead = (own.stages_per_rank - 1) * group + own.after
    return [(ahead, "F"), (own.rank, "F I"), (own.passes, "F I W")]


def _zero_bubble_v(own: _Rank) -> Phases:
    """ZB-V of Qi et al. `d` is the rank's stage on the way down the V, and `u` its stage on the way up."""
    rank, after = own.rank, own.after
    return [
        (2 * after + 1, "Fd"),
        (rank, "Fu Fd"),
        (after + 1, "Fu Iu W"),
        (own.microbatches - own.ranks, "Fd Id W Fu Iu W"),
        (rank, "Id Iu"),
        (after + 1, "Id W"),
        (2 * rank, "W"),
    ]


def _dual_pipe_v(own: _Rank) -> Phases:
    """DeepSeek's DualPipeV: whole backward passes in the steady state, split ones while it fills and drains."""
    rank, after = own.rank, own.after
    whole = " ".join(itertools.islice(itertools.cycle(["Bu", "Bd"]), rank + 1))
    split = " ".join(itertools.islice(itertools.cycle(["Iu", "Id"]), rank + 1, 2 * rank + 2))
    return [
        (2 * after, "Fd"),
        (rank + 1, "Fd Fu"),
        (after, "Iu W Fu"),
        (own.microbatches - own.ranks - after, "Fd Bu Fu Bd"),
        (after, "Bu Fu Bd"),
        (1, f"{whole} {split}"),
        (after, "W Id"),
        (rank + 1, "W"),
    ]


def _looped(phases: Callable[[_Rank, int], Phases], own: _Rank) -> list[Action]:
    """Rank r holds stages r, r + ranks, and so on. A group of microbatches passes one of them before the next."""
    # A group shorter than the loop of ranks would leave rank 0 waiting for it to come round.
    count = 1 if phases is _forwards_first else max(1, own.microbatches // own.ranks)
    edges = [-(-own.microbatches * index // count) for index in range(count + 1)]
    groups = [range(start, stop) for start, stop in itertools.pairwise(edges)]
    stages = range(own.rank, own.ranks * own.stages_per_rank, own.ranks)
    forward = [(stage, microbatch) for group in groups for stage in stages for microbatch in group]
    backward = [(stage, microbatch) for group in groups for stage in reversed(stages) for microbatch in group]
    return _play(phases(own, len(groups[0])), {"F": forward, "B": backward})


def _folded(phases: Callable[[_Rank], Phases], own: _Rank) -> list[Action]:
    """The stages run down the ranks and back up in a V, so rank 0 holds the first and the last."""
    # The patterns assume that the V fills up. With fewer microbatches, plan for enough and drop the rest.
    full = own._replace(microbatches=max(own.microbatches, 2 * own.ranks))
    down = [(own.rank, microbatch) for microbatch in range(full.microbatches)]
    up = [(own.ranks + own.after, microbatch) for microbatch in range(full.microbatches)]
    actions = _play(phases(full), {"Fd": down, "Bd": down, "Fu": up, "Bu": up})
    return [action for action in actions if action.microbatch < own.microbatches]


def _play(phases: Phases, orders: dict[str, list[tuple[int, int]]]) -> list[Action]:
    queues = {name: deque(order) for name, order in orders.items()}
    queues["W"] = deque()
    actions = []
    for repeats, pattern in phases:
        for word in pattern.split() * repeats:
            if queue := queues[word.replace("I", "B")]:
                work = queue.popleft()
                actions.append(Action(word[0], *work))
                if word[0] == "I":
                    queues["W"].append(work)
    return actions


class _Named(NamedTuple):
    placement: Callable[..., list[Action]]
    phases: Callable[..., Phases]
    stages_per_rank: int
    instead: str | None = None  # the like schedule for another number of stages a rank; None if this one takes any


SCHEDULES = {
    "gpipe": _Named(_looped, _forwards_first, 1, "looped-bfs"),
    "1f1b": _Named(_looped, _one_forward_one_backward, 1, "interleaved-1f1b"),
    "interleaved-1f1b": _Named(_looped, _one_forward_one_backward, 2),
    "looped-bfs": _Named(_looped, _forwards_first, 2),
    "zero-bubble": _Named(_looped, _zero_bubble, 1, "interleaved-zero-bubble"),
    "interleaved-zero-bubble": _Named(_looped, _zero_bubble, 2),
    "zbv": _Named(_folded, _zero_bubble_v, 2, "interleaved-zero-bubble"),
    "dualpipe-v": _Named(_folded, _dual_pipe_v, 2, "interleaved-zero-bubble"),
}


def make_schedule(name: str, ranks: int, microbatches: int, stages_per_rank: int | None = None) -> Schedule:
    """The schedule called `name`, for any number of ranks and microbatches.

    `gpipe`, `1f1b` and `zero-bubble` run one stage a rank, and `zbv` and `dualpipe-v` two. `interleaved-1f1b`,
    `looped-bfs` and `interleaved-zero-bubble` run `stages_per_rank`, two by default.
    """
    if not isinstance(name, str) or name not in SCHEDULES:
        raise ValueError(f"There is no schedule called {name!r}. Choose one of {', '.join(SCHEDULES)}.")
    named = SCHEDULES[name]
    if stages_per_rank is None:
        stages_per_rank = named.stages_per_rank
    for what, count in (("ranks", ranks), ("microbatches", microbatches), ("stages_per_rank", stages_per_rank)):
        if type(count) is not int or count < 1:
            raise ValueError(f"{what} must be a positive integer, not {count!r}.")
    if named.instead and stages_per_rank != named.stages_per_rank:
        raise ValueError(
            f"The schedule {name} needs stages_per_rank={named.stages_per_rank}, not {stages_per_rank}. "
            f"Use {named.instead}, which takes any number."
        )
    places = [_Rank(rank, ranks, microbatches, stages_per_rank) for rank in range(ranks)]
    return Schedule([named.placement(named.phases, own) for own in places], name)
