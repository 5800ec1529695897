"""A pipeline schedule as data: for each rank, the actions that it runs, in order."""

import itertools
import re
from collections import defaultdict
from collections.abc import Iterable

from shardwise.pipelining.actions import DURATION, Action, start_times


class Schedule:
    """Which rank runs which pass of which stage, in which order. Every Schedule is complete and free of deadlocks.

    `str()` draws the timeline, a cell per unit of time, and `parse` reads that drawing back:

    >>> print(Schedule.parse("0F0 0F1 0B0 0B1\\n1F0 1B0 1F1 1B1"))
    rank 0: 0F0 0F1  .   .  0B0----  .  0B1----
    rank 1:  .  1F0 1B0---- 1F1 1B1----  .   .
    """

    def __init__(self, actions: Iterable[Iterable[Action]], name: str = "custom") -> None:
        self.name = name
        self.actions = tuple(tuple(Action(*action) for action in row) for row in actions)
        self._owners = _owners(self.actions)
        self.ranks = len(self.actions)
        self.stages = 1 + max(self._owners)
        self.microbatches = 1 + max(action.microbatch for row in self.actions for action in row)
        self._check_complete()
        self.starts = start_times(self.actions)
        self.length = max(start + DURATION[action.kind] for action, start in self.starts.items())

    @classmethod
    def parse(cls, text: str) -> "Schedule":
        """Reads a line per rank of actions such as 0F3: the stage, the kind (F, B, or I and W) and the microbatch."""
        if not isinstance(text, str):
            raise TypeError(f"A written schedule is a string with a line per rank, not {type(text).__name__}.")
        rows = []
        for line in filter(str.strip, text.splitlines()):
            words = re.sub(r"^\s*rank +\d+:|,", " ", line).split()
            rows.append([Action.parse(word.rstrip("-")) for word in words if word != "."])
        return cls(rows)

    def rank_of(self, stage: int) -> int:
        """The rank that runs `stage`."""
        if stage not in self._owners:
            raise ValueError(f"The schedule has stages 0 to {self.stages - 1}, not {stage!r}.")
        return self._owners[stage]

    def stages_of(self, rank: int) -> tuple[int, ...]:
        """The stages that `rank` runs, in ascending order."""
        return tuple(stage for stage in range(self.stages) if self._owners[stage] == rank)

    def first(self, microbatches: int) -> "Schedule":
        """This schedule with only its first microbatches. They are independent, so dropping some cannot deadlock."""
        if not 1 <= microbatches <= self.microbatches:
            raise ValueError(f"Cannot take the first {microbatches} of {self.microbatches} microbatches.")
        if microbatches == self.microbatches:
            return self
        rows = [[action for action in row if action.microbatch < microbatches] for row in self.actions]
        return Schedule(rows, self.name)

    @property
    def idle_fraction(self) -> float:
        """The share of all ranks' time spent waiting, with F, I and W equally long and transfers free."""
        total = self.ranks * self.length
        return (total - sum(DURATION[action.kind] for action in self.starts)) / total

    @property
    def peak_microbatches(self) -> int:
        """The most microbatches whose activations one rank holds at once, counted once for each of its stages."""
        return max(max(live_microbatches(row)) for row in self.actions)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Schedule) and self.actions == other.actions

    def __hash__(self) -> int:
        return hash(self.actions)

    def __repr__(self) -> str:
        return f"<Schedule {self.name}: ranks={self.ranks}, stages={self.stages}, microbatches={self.microbatches}>"

    def __str__(self) -> str:
        width = max(len(str(action)) for action in self.starts)
        lines = []
        for rank, row in enumerate(self.actions):
            cells = [".".center(width)] * self.length
            for action in row:
                start, span = self.starts[action], DURATION[action.kind]
                text = str(action).ljust(span * (width + 1) - 1, "-" if span > 1 else " ")
                cells[start : start + span] = [text] + [""] * (span - 1)
            lines.append(f"rank {rank:{len(str(self.ranks - 1))}}: " + " ".join(filter(None, cells)).rstrip())
        return "\n".join(lines)

    def _check_complete(self) -> None:
        kinds = defaultdict(list)
        for kind, stage, microbatch in itertools.chain(*self.actions):
            kinds[stage, microbatch].append(kind)
        for stage in range(self.stages):
            for microbatch in range(self.microbatches):
                found = kinds[stage, microbatch]
                if sorted(found) not in (["B", "F"], ["F", "I", "W"]):
                    forward, backward, inputs, weights = (Action(kind, stage, microbatch) for kind in "FBIW")
                    has = " ".join(str(Action(kind, stage, microbatch)) for kind in found) or "no action"
                    raise ValueError(
                        f"The schedule has {has} for stage {stage} and microbatch {microbatch}. "
                        f"It needs {forward} once, and then either {backward} or both {inputs} and {weights}, once."
                    )


def live_microbatches(row: Iterable[Action]) -> list[int]:
    """How many a rank holds after each of its actions."""
    change = {"F": 1, "I": 0, "W": -1, "B": -1}
    return list(itertools.accumulate(change[action.kind] for action in row))


def _owners(actions: tuple[tuple[Action, ...], ...]) -> dict[int, int]:
    """The rank of each stage."""
    if not actions or not all(actions):
        raise ValueError("A schedule needs a line of actions for each rank, such as '0F0 0B0\\n1F0 1B0'.")
    owners: dict[int, int] = {}
    for rank, row in enumerate(actions):
        for action in row:
            if action.stage < 0 or action.microbatch < 0:
                raise ValueError(f"Stages and microbatches count from 0, but the schedule has {action!r}.")
            if owners.setdefault(action.stage, rank) != rank:
                raise ValueError(
                    f"Stage {action.stage} is on rank {owners[action.stage]}, but rank {rank} has {action}. "
                    "Keep all actions of a stage on one rank."
                )
    return owners
