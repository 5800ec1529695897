"""Runs every rank of a job inside this process."""

import copy
import ctypes
import threading
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch

from shardwise._torch import settings
from shardwise.runtime import world
from shardwise.runtime.rank_state import RankState
from shardwise.runtime.reports import Failure, is_clean_exit
from shardwise.transport.simulated import Simulation

Result = TypeVar("Result")

_UNWIND_SECONDS = 5.0


def simulate(fn: Callable[..., Result], args: Sequence[Any] = (), *, ranks: int) -> list[Result]:
    """Runs `fn(rank, *args)` once for each rank, inside this process, and returns the results in rank order.

    The ranks take turns, so a run is deterministic and a debugger works. Each rank has its own deep copy of `args`, and
    its own random state, warning filters and PyTorch settings (such as the default dtype or `sdpa_kernel`). These start
    as the caller's, which are left as they were. What `fn` closes over is shared. The first rank to fail ends the job
    with a RankError.
    """
    world.check_ranks(ranks)
    world.check_call(fn, args)
    copies = [_copy(args) for _ in range(ranks)]
    results: list[Any] = [None] * ranks
    failures: list[tuple[int, BaseException]] = []
    if torch.cuda.is_available():
        torch.cuda.init()  # or its generators would come to life inside one rank, and be shared
    callers, per_thread = RankState(), settings.read(settings.PER_THREAD)
    left: list[RankState | None] = [None]  # by the rank that ran last, unless it has ended

    def save() -> Callable[[], None]:
        own = left[0] = RankState()
        return lambda: own.restore(left[0])

    simulation = Simulation(ranks, save)

    def run(rank: int, start: RankState) -> None:
        try:
            if simulation.begin(rank):
                settings.write(settings.PER_THREAD, per_thread)
                start.restore()
                world.enter_simulated(simulation.fabrics[rank])
                with torch.autograd.set_multithreading_enabled(False):  # backward must stay on this rank's thread
                    results[rank] = fn(rank, *copies[rank])
                world.finish_work()
        except BaseException as error:
            if not is_clean_exit(error):
                failures.append((rank, error))
                simulation.fail(rank, Failure.of_error(rank, error).fate)
        finally:
            try:
                settings.write(settings.PER_THREAD, per_thread)  # new threads start with the last num_threads set
            finally:
                left[0] = None
                simulation.end(rank)

    threads = [
        threading.Thread(target=run, args=(rank, RankState(copy_filters=True)), name=f"rank {rank}", daemon=True)
        for rank in range(ranks)
    ]
    try:
        _run_threads(simulation, threads)
    finally:
        callers.restore()
    if failures:
        rank, error = failures[0]
        raise Failure.of_error(rank, error).error() from error
    return results


def _copy(args: Sequence[Any]) -> Sequence[Any]:
    try:
        return copy.deepcopy(args)
    except Exception as error:
        raise TypeError(
            f"Each rank needs its own copy of args, which cannot be copied: {error}. "
            "Make that object inside the function, or let the function close over it."
        ) from error


def _run_threads(simulation: Simulation, threads: list[threading.Thread]) -> None:
    for thread in threads:
        thread.start()
    try:
        simulation.start()
        simulation.finished.wait()
    except BaseException:  # Ctrl-C reaches only the main thread, so pass it on to the rank that is running
        simulation.fail(simulation.running, "was interrupted")
        running = ctypes.c_ulong(threads[simulation.running].ident or 0)
        if not simulation.finished.is_set():
            ctypes.pythonapi.PyThreadState_SetAsyncExc(running, ctypes.py_object(KeyboardInterrupt))
        simulation.finished.wait(_UNWIND_SECONDS)
        raise
    finally:
        if simulation.finished.is_set():
            for thread in threads:
                thread.join()
