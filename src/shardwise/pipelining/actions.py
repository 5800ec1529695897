"""What a rank does in one step of a pipeline, and when each step can start."""

import re
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

# A forward, an input pass and a weight pass count as equally long. B is the last two in one.
DURATION = {"F": 1, "I": 1, "W": 1, "B": 2}


class Action(NamedTuple):
    """One pass of one stage over one microbatch: F, B, or B's two halves I (inputs) and W (weights)."""

    kind: str
    stage: int
    microbatch: int

    def __str__(self) -> str:
        return f"{self.stage}{self.kind}{self.microbatch}"

    @classmethod
    def parse(cls, word: str) -> "Action":
        match = re.fullmatch(r"(\d+)([FBIW])(\d+)", word)
        if match is None:
            raise ValueError(
                f"Cannot read the action {word!r}. Write the stage, the kind (F, B, I or W) and the microbatch, "
                "as in 0F3."
            )
        return cls(match[2], int(match[1]), int(match[3]))


def start_times(actions: Sequence[Sequence[Action]]) -> dict[Action, int]:
    """When each action starts, if ranks keep their order and transfers take no time. Raises on a deadlock."""
    owner = {action: rank for rank, row in enumerate(actions) for action in row}
    queues = [deque(row) for row in actions]
    free_at = [0] * len(actions)
    starts: dict[Action, int] = {}
    while any(queues):
        started = len(starts)
        for rank, queue in enumerate(queues):
            while queue:
                needs = _needs(queue[0], owner)
                if any(need not in starts for need in needs):
                    break
                action = queue.popleft()
                starts[action] = max([free_at[rank], *(starts[need] + DURATION[need.kind] for need in needs)])
                free_at[rank] = starts[action] + DURATION[action.kind]
        if len(starts) == started:
            raise ValueError(_describe_deadlock(queues, owner, starts))
    return starts


def _needs(action: Action, owner: dict[Action, int]) -> list[Action]:
    kind, stage, microbatch = action
    if kind == "F":
        wanted = [("F", stage - 1)]
    elif kind == "W":
        wanted = [("I", stage)]
    else:
        wanted = [("F", stage), ("B", stage + 1), ("I", stage + 1)]
    return [need for kind, stage in wanted if (need := Action(kind, stage, microbatch)) in owner]


def _describe_deadlock(queues: list[deque[Action]], owner: dict[Action, int], starts: dict[Action, int]) -> str:
    """Follows who waits for whom until it comes full circle, and names the ranks on that circle."""
    waits: dict[int, str] = {}
    rank = next(rank for rank, queue in enumerate(queues) if queue)
    while rank not in waits:
        stuck = queues[rank][0]
        need = next(need for need in _needs(stuck, owner) if need not in starts)
        other = owner[need]
        waits[rank] = f"  rank {rank}: {stuck} waits for {need}, which rank {other} runs after {queues[other][0]}"
        rank = other
    circle = list(waits.values())[list(waits).index(rank) :]
    return "\n".join(["The schedule has a deadlock.", *circle, "Move one of the awaited actions earlier."])
