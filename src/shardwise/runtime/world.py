"""The job that this rank belongs to."""

import atexit
import os
import sys
import threading
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from shardwise.runtime import open_files
from shardwise.runtime.cluster import started_by_launcher
from shardwise.runtime.devices import device_of
from shardwise.transport.cpu_quota import within_quota
from shardwise.transport.group import Event, Fabric
from shardwise.transport.simulated import Simulation


class World:
    """One rank's view of its job. Whatever would be a global variable in a process belongs in `state`."""

    def __init__(self, fabric: Fabric, device: torch.device) -> None:
        self.rank = fabric.rank
        self.size = fabric.size
        self.device = device
        self.fabric = fabric
        self.state: dict[Any, Any] = {}
        self.unfinished: list[Any] = []  # work in the background; `wait()` ends one, and takes it off this list
        self.group = fabric.group
        self.everyone = fabric.group(tuple(range(fabric.size)))


class _Thread(threading.local):
    world: World | None = None


_thread = _Thread()  # the world of a simulated rank
_world: World | None = None  # the world of this process
_process_group: Any = None  # the torch.distributed group that `_world` was built on
_pid = 0  # the process that made `_world`; its forks, such as data loaders, must not close it


def current() -> World:
    """This rank's world, joining the job first if need be."""
    world = _thread.world
    if world is not None:
        return world
    # A program may set up torch.distributed late, or several times. The world follows it.
    process_group = dist.group.WORLD
    if _world is not None and (process_group is _process_group or process_group is None):
        return _world
    return _join(None)


def joined() -> World | None:
    """The world that `current` gave last, which is much quicker to find, and cannot change within a step."""
    return _thread.world or _world


def init(*, timeout: float | None = None) -> None:
    """Joins the job that `torchrun`, `srun`, `mpirun` or `shardwise run` started, or adopts `torch.distributed`'s.

    A plain script is a world of one. Any call that needs a world does this itself. `timeout` is the longest that one
    rank waits for another, in seconds; it counts only in the call that joins.
    """
    check_timeout(timeout)
    if _thread.world is None and _world is None:
        _join(timeout)
    current()


def rank() -> int:
    """This rank's number, from 0."""
    return current().rank


def world_size() -> int:
    """The number of ranks in the job."""
    return current().size


@contextmanager
def record() -> Iterator[list[Event]]:
    """Gives a list that fills with this rank's communication calls, those of backward included."""
    log: list[Event] = []
    logs = current().fabric.logs
    logs.append(log)
    try:
        yield log
    finally:
        logs[:] = [other for other in logs if other is not log]


def enter_simulated(fabric: Fabric) -> None:
    """Makes the calling thread a simulated rank for the rest of its life."""
    _thread.world = World(fabric, device_of(0))


def is_simulated() -> bool:
    """Whether the calling thread is a rank of `simulate`."""
    return _thread.world is not None


def finish_work(chosen: Callable[[Any], bool] = lambda work: True) -> None:
    """Waits for what this rank has left running in the background, and raises if that failed."""
    world = _thread.world or _world
    for work in list(filter(chosen, world.unfinished)) if world is not None else ():
        work.wait()


def leave(fate: str) -> None:
    """Tells the peers, if this process has joined a job, why it is about to end."""
    if _world is not None:
        _world.fabric.leave(fate)


def check_call(fn: Callable[..., Any], args: Sequence[Any]) -> None:
    if not callable(fn):
        raise TypeError(f"The ranks need a function to run, not {fn!r}. Pass the function without calling it.")
    if not isinstance(args, tuple | list):
        raise TypeError(f"args is a tuple of arguments, not a {type(args).__name__}. Write one argument as args=(x,).")


def check_ranks(ranks: int) -> None:
    if type(ranks) is not int:
        raise TypeError(f"ranks is the number of ranks, such as ranks=2, not {ranks!r}.")
    if ranks < 1:
        raise ValueError(f"A job needs at least one rank, not {ranks}.")


def check_timeout(timeout: float | None) -> None:
    if timeout is not None and not isinstance(timeout, int | float):
        raise TypeError(f"timeout is a number of seconds, not {timeout!r}.")
    if timeout is not None and not 0 < timeout < 1e9:
        raise ValueError(f"timeout is a positive number of seconds, or None for the default, not {timeout}.")


def _join(timeout: float | None) -> World:
    global _world, _process_group, _pid
    _close()
    if not (dist.is_initialized() or started_by_launcher()):
        _world = World(Simulation(1).fabrics[0], device_of(0))
        return _world

    from shardwise.transport.connect import connect

    timeout = _timeout_from_environment() if timeout is None else timeout
    device = device_of(int(os.environ["LOCAL_RANK"]) if "LOCAL_RANK" in os.environ else None)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    adopted = dist.is_initialized()
    if not adopted:
        _start_torch_distributed(device, timeout)
        _share_quota()
    _world, _process_group, _pid = World(connect(timeout, device), device), dist.group.WORLD, os.getpid()
    atexit.register(_close)
    if timeout is not None and not adopted:
        _process_group.set_timeout(timedelta(seconds=timeout))
    return _world


def _start_torch_distributed(device: torch.device, timeout: float | None) -> None:
    from shardwise.transport.gpus import Gpus
    from shardwise.transport.rendezvous import fresh_store

    open_files.check_join(int(os.environ["WORLD_SIZE"]))
    # Start-up is no wait for a peer's call: a short timeout must not fail a job whose ranks are slow to import.
    patience = timedelta(seconds=max(timeout or 0, 1800))
    store, rank, size = next(dist.rendezvous("env://", timeout=patience))
    store = fresh_store(store, range(size), rank)
    gpus = Gpus(store, rank, device)
    backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" and gpus.are_distinct(tuple(range(size))) else "gloo"
    dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=patience)
    atexit.register(_destroy_process_group, os.getpid())


def _share_quota() -> None:
    """PyTorch starts a thread for each core that it sees, whatever a container lets it use."""
    if "OMP_NUM_THREADS" not in os.environ:
        threads, neighbours = torch.get_num_threads(), int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        if (allowed := max(1, within_quota(threads * neighbours) // neighbours)) < threads:
            torch.set_num_threads(allowed)


def _close() -> None:
    global _process_group, _pid
    if _world is not None and _pid == os.getpid():
        try:
            finish_work()
        except Exception:  # Python would end with the status 0 all the same
            traceback.print_exc()
            sys.stderr.flush()
            os._exit(1)
        _process_group, _pid = None, 0
        _world.fabric.close()


def _destroy_process_group(pid: int) -> None:
    if pid == os.getpid() and dist.is_initialized():
        dist.destroy_process_group()


def _timeout_from_environment() -> float | None:
    text = os.environ.get("SHARDWISE_TIMEOUT")
    if not text:
        return None
    try:
        check_timeout(float(text))
    except ValueError:
        raise ValueError(f"SHARDWISE_TIMEOUT is a positive number of seconds, not {text!r}.") from None
    return float(text)
