"""The process between the launcher and its ranks.

It imports torch once and forks the ranks from that clean state, and it serves their rendezvous. It outlives the
launcher for just long enough to kill every process of the job, however the launcher ended.
"""

import contextlib
import ctypes
import gc
import importlib
import os
import pickle
import select
import signal
import socket
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist

from shardwise.runtime import world
from shardwise.runtime.launcher.shipping import pack_result
from shardwise.runtime.reports import Failure, Notice, is_clean_exit

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_POLL_SECONDS = 0.5


@dataclass(frozen=True)
class Orders:
    """What the launcher asks for. The numbers are file descriptors, which the supervisor inherits."""

    task: bytes  # a pickled function of no arguments, for each rank to call
    preload: list[str]
    launcher: int  # its process id
    lifeline: int  # a pipe that ends when the launcher does
    notices: int
    files: list[int]  # one for each rank


def main(orders: Orders) -> None:
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # a pool of threads would not survive the fork
    if not torch.cuda.device_count():  # a library may start CUDA when it is imported, which would not survive it either
        for name in orders.preload:
            with contextlib.suppress(Exception):  # the rank's own import will report it
                importlib.import_module(name)
    listener = socket.create_server(("127.0.0.1", 0), backlog=socket.SOMAXCONN)
    port = listener.getsockname()[1]
    os.environ["MASTER_PORT"] = str(port)
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)  # orphans become our children, so none can slip away
    gc.freeze()  # keeps the imported modules' pages shared, and the ranks' exits quick

    ranks, supervisor = {}, os.getpid()
    for rank in range(len(orders.files)):
        if (pid := os.fork()) == 0:
            listener.close()
            _become_rank(rank, supervisor, threads)
            sys.exit(_work(rank, orders))
        ranks[pid] = rank
    try:
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            signal.signal(number, signal.SIG_IGN)  # a scheduler may signal every process; the launcher decides
        for pid, rank in ranks.items():
            Notice.STARTED.post(orders.notices, rank, pid)
        store = dist.TCPStore(
            "127.0.0.1", port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
        )
        _watch(ranks, orders)
        del store
    except BrokenPipeError:  # the launcher is gone
        pass
    finally:
        _kill_descendants()
    os._exit(0)


def _become_rank(rank: int, supervisor: int, threads: int) -> None:
    _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != supervisor:
        os._exit(1)
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank))
    signal.signal(signal.SIGINT, signal.default_int_handler)
    if rank > 0:
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "reconfigure"):  # whole lines: the ranks' do not mix, and a kill loses none
            stream.reconfigure(line_buffering=True, write_through=False)
    torch.set_num_threads(threads)
    torch.default_generator.seed()  # as in separately started processes
    np.random.seed()


def _work(rank: int, orders: Orders) -> int:
    pid = os.getpid()
    for descriptor in (orders.notices, orders.lifeline, *orders.files):
        os.set_inheritable(descriptor, False)
    failure = None
    try:
        report = pack_result(pickle.loads(orders.task)())
        world.finish_work()
    except BaseException as error:
        if os.getpid() != pid:  # a fork of the rank has come back through here
            raise
        failure = None if is_clean_exit(error) else Failure.of_error(rank, error)
        report = pickle.dumps(failure)
    if os.getpid() == pid:
        with open(orders.files[rank], "wb", closefd=False) as file:
            file.write(report)
        # The launcher hears of a failure before the peers do, so it comes before theirs.
        (Notice.RETURNED if failure is None else Notice.RAISED).post(orders.notices, rank)
        if failure is not None:
            world.leave(failure.fate)
    return 0 if failure is None else failure.exit_code


def _watch(ranks: dict[int, int], orders: Orders) -> None:
    """Reports the ranks' exits until the launcher lets go."""
    woken, wake = os.pipe()
    os.set_blocking(wake, False)
    signal.set_wakeup_fd(wake)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    poller = select.poll()
    poller.register(woken, select.POLLIN)
    poller.register(orders.lifeline, select.POLLIN)
    while os.getppid() == orders.launcher:  # a fork of the launcher may hold the lifeline open
        with contextlib.suppress(ChildProcessError):
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                if ended[0] in ranks:
                    Notice.EXITED.post(orders.notices, ranks.pop(ended[0]), os.waitstatus_to_exitcode(ended[1]))
        ready = dict(poller.poll(1000 * _POLL_SECONDS))
        if orders.lifeline in ready:
            return
        if woken in ready:
            os.read(woken, 4096)


def _kill_descendants() -> None:
    if sys.platform != "linux":
        os.killpg(0, signal.SIGKILL)
    with contextlib.suppress(ChildProcessError):
        while True:
            os.waitpid(-1, os.WNOHANG)  # raises once there are no children
            children = _children()
            for pid in children:
                os.kill(pid, signal.SIGKILL)
            for pid in children:
                os.waitpid(pid, 0)  # by now its own children are ours


def _children() -> list[int]:
    found = []
    for path in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError, IndexError):
            if int(path.read_bytes().rpartition(b")")[2].split()[1]) == os.getpid():
                found.append(int(path.parent.name))
    return found


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, *map(ctypes.c_ulong, (value, 0, 0, 0)))
