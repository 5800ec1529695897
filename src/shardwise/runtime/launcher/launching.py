"""Runs a function or a script with one process for each rank."""

import os
import pickle
import runpy
import signal
import sys
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from shardwise.runtime import world
from shardwise.runtime.devices import gpu_count
from shardwise.runtime.reports import Failure

Result = TypeVar("Result")


def launch(
    fn: Callable[..., Result], args: Sequence[Any] = (), *, ranks: int | None = None, timeout: float | None = None
) -> list[Result]:
    """Runs `fn(rank, *args)` in one process for each rank, and returns the results in rank order.

    By default there is one rank for each GPU, or else 2. `timeout` is the longest that one rank waits for another, in
    seconds. The first rank to fail ends the job with a RankError. Under torchrun, `fn` runs in place.
    """
    from shardwise.runtime.launcher import job, shipping

    shipping.check_not_reentered()
    world.check_call(fn, args)
    world.check_timeout(timeout)
    if ranks is not None:
        world.check_ranks(ranks)
    if not world.is_simulated() and world.started_by_launcher():
        return _run_in_place(fn, args, ranks, timeout)
    ranks = ranks or default_ranks()
    call = shipping.PackedCall.pack(fn, args)
    outcome = job.run_job(call, ranks, timeout=timeout, preload=shipping.libraries_of(fn))
    if outcome.signal is not None:
        signal.raise_signal(outcome.signal)  # it was meant for the caller too
    if outcome.cause is not None:
        raise outcome.cause.error()
    for rank in set(range(ranks)) - outcome.results.keys():
        raise Failure(rank, "was interrupted").error()
    return [pickle.loads(outcome.results[rank]) for rank in range(ranks)]


def default_ranks() -> int:
    return gpu_count() or 2


def run_script(path: str, arguments: Sequence[str]) -> None:
    """Does in this process what `python path arguments` does."""
    sys.argv[:] = [path, *arguments]
    sys.path.insert(0, os.path.dirname(os.path.realpath(path)))
    runpy.run_path(path, run_name="__main__")


def _run_in_place(fn: Callable[..., Any], args: Sequence[Any], ranks: int | None, timeout: float | None) -> list[Any]:
    from shardwise.runtime.launcher.shipping import pack_result

    started = int(os.environ["WORLD_SIZE"])
    if ranks not in (None, started):
        raise ValueError(f"launch asks for {ranks} ranks, but the launcher has started {started}. Leave `ranks` out.")
    world.init(timeout=timeout)
    here = world.current()
    try:
        result = pack_result(fn(here.rank, *args))
    except Exception as error:
        raise Failure.of_error(here.rank, error).error() from error
    return [pickle.loads(each) for each in here.everyone.exchange(result, "launch")]
