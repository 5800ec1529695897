"""Puts the sends and receives into a schedule."""

from shardwise.pipelining.actions import DURATION, Action, start_times
from shardwise.pipelining.schedule import Schedule

# Where the other end of a transfer is, counted in stages from the local one.
_STEP = {"send_F": 1, "recv_F": -1, "send_B": -1, "recv_B": 1}


def with_transfers(schedule: Schedule, forward_only: bool = False) -> list[list[Action]]:
    """Each rank's actions, with a send and a receive wherever neighbouring stages are on different ranks.

    Every rank's list is its part of one global order, in which a send stands beside its receive. So the earliest
    unfinished step can always run, even if sends block, and two ranks agree on the order of their messages.
    """
    starts = schedule.starts
    if forward_only:
        starts = start_times([[action for action in row if action.kind == "F"] for row in schedule.actions])
    # A transfer happens as its producer ends, and before any pass that starts at that time.
    steps: list[tuple[int, bool, list[Action]]] = []
    for action, start in starts.items():
        steps.append((start, True, [action]))
        steps.append((start + DURATION[action.kind], False, _transfer_after(action, schedule)))
    rows: list[list[Action]] = [[] for _ in range(schedule.ranks)]
    for _, _, actions in sorted(steps):
        for action in actions:
            rows[schedule.rank_of(action.stage)].append(action)
    return rows


def peer_stage(transfer: Action) -> int:
    """The stage at the other end of a send or a receive."""
    return transfer.stage + _STEP[transfer.kind]


def _transfer_after(action: Action, schedule: Schedule) -> list[Action]:
    """The send and the receive that carry `action`'s result to another rank, if it goes to one."""
    if action.kind == "W":
        return []
    direction = "F" if action.kind == "F" else "B"
    send = action._replace(kind=f"send_{direction}")
    target = peer_stage(send)
    if not 0 <= target < schedule.stages or schedule.rank_of(target) == schedule.rank_of(action.stage):
        return []
    return [send, Action(f"recv_{direction}", target, action.microbatch)]
