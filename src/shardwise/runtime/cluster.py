"""Makes the tasks of srun and mpirun the ranks of one job, by giving them torchrun's variables."""

import os
from typing import NamedTuple


class _Starter(NamedTuple):
    """A command, and the variables that it sets for each task."""

    command: str
    size: str
    rank: str
    local_rank: str


# mpirun comes first: within a Slurm job, its tasks inherit the variables of the step that runs its daemons.
# SLURM_NTASKS would not do, since it is also set in a batch script, which runs once.
_STARTERS = (
    _Starter("mpirun", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_LOCAL_RANK"),
    _Starter("mpirun", "PMI_SIZE", "PMI_RANK", "MPI_LOCALRANKID"),
    _Starter("srun", "SLURM_STEP_NUM_TASKS", "SLURM_PROCID", "SLURM_LOCALID"),
)
_ALONE = "If each task is meant to work alone, set WORLD_SIZE=1."


def started_by_launcher() -> bool:
    """Whether this process was started as a rank. Then RANK, WORLD_SIZE and MASTER_ADDR are set once this returns."""
    if _is_rank():
        return True
    if (starter := _starter()) is None:
        return False
    size = os.environ[starter.size]
    if not (os.environ.get("MASTER_ADDR") and os.environ.get("MASTER_PORT")):
        raise ValueError(
            f"{starter.command} has started {size} tasks, which need an address to meet at. For all of them, set "
            f"MASTER_ADDR to the host of task 0 and MASTER_PORT to a free port on it. {_ALONE}"
        )
    if os.environ.setdefault("WORLD_SIZE", size) != size:
        raise ValueError(
            f"WORLD_SIZE is {os.environ['WORLD_SIZE']}, but {starter.command} has started {size} tasks. "
            "Unset it, or start one task for each rank."
        )
    os.environ["RANK"] = os.environ[starter.rank]
    if starter.local_rank in os.environ:
        os.environ["LOCAL_RANK"] = os.environ[starter.local_rank]
    return True


def check_only_task(command: str) -> None:
    """Refuses a `command` that starts ranks of its own, where it runs once for each of several tasks."""
    if not _is_rank() and (starter := _starter()) is not None:
        raise ValueError(
            f"{starter.command} has started {os.environ[starter.size]} tasks, and {command} would start a separate job "
            f"in each. Use `{starter.command} python SCRIPT`, with one task for each rank. {_ALONE}"
        )


def _is_rank() -> bool:
    return all(name in os.environ for name in ("RANK", "WORLD_SIZE", "MASTER_ADDR"))


def _starter() -> _Starter | None:
    """The command that started this process as one of several tasks."""
    for starter in sorted(_STARTERS, key=lambda each: each.local_rank not in os.environ):  # srun may set PMI's too
        is_shell = starter.command == "srun" and "SLURM_PTY_PORT" in os.environ  # only task 0 has the terminal
        if starter.size in os.environ and starter.rank in os.environ and not is_shell:
            return None if "1" in (os.environ[starter.size], os.environ.get("WORLD_SIZE")) else starter
    return None
