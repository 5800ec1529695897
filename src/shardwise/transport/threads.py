"""Keeps two threads' collectives on one group from being paired with each other.

Calls are paired by their order, and two threads have none that the ranks share. Calls that overlap on one rank show
that, but the threads may also arrive in opposite orders on two ranks. So a call from a worker thread says on the board
which thread made it. A main thread says nothing and pays nothing, unless it follows a worker.
"""

import threading
import weakref
from collections import Counter
from collections.abc import Callable
from typing import TypeVar

from shardwise.errors import CollectiveError
from shardwise.transport.channel import Channel
from shardwise.transport.watch import THREAD_PREFIX, Caller, is_idle

Result = TypeVar("Result")

_MAIN = "the main thread"
_names: weakref.WeakKeyDictionary[threading.Thread, str] = weakref.WeakKeyDictionary()
_started: Counter[str] = Counter()
_naming = threading.Lock()


class OneThreadAtATime:
    """Guards the collectives of one channel."""

    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._in_call = threading.Lock()
        self.after_worker = False
        self._fault: str | None = None

    def run(self, call: Callable[..., Result], *args: object) -> Result:
        if self._channel.route.size == 1:
            return call(*args)
        if not self._in_call.acquire(False):
            raise self._refuse(f"two threads of rank {self._channel.watch.rank} made calls at once")
        try:
            thread = threading.current_thread()
            if thread is threading.main_thread() and not self.after_worker:
                result = call(*args)
            else:
                result = self._compared(thread, call, args)
            if self._fault is not None:
                raise self._refuse(self._fault)
            return result
        finally:
            self._in_call.release()

    def _compared(self, thread: threading.Thread, call: Callable[..., Result], args: tuple) -> Result:
        channel, watch = self._channel, self._channel.watch
        self.after_worker = _is_worker(thread)
        channel.forget_calls()  # a repeated call would pass by here
        if not (self.after_worker or thread is threading.main_thread()):
            return call(*args)
        running = _running()
        own = Caller(channel.calls + 1, running[thread], frozenset(running.values()))
        watch.sign(channel.route.context, own)
        result = call(*args)
        peers = [rank for rank in channel.route.ranks if rank != watch.rank]
        watch.board.refresh(peers)
        for rank in peers:
            for other in watch.board.read(rank).callers.get(channel.route.context, ()):
                rivals = other.thread in own.running or own.thread in other.running
                if other.call == own.call and other.thread != own.thread and rivals:
                    raise self._refuse(
                        f"{own.thread} of rank {watch.rank} was paired with {other.thread} of rank {rank}"
                    )
        return result

    def _refuse(self, fault: str) -> CollectiveError:
        self._fault = fault
        self._channel.give_up(fault)
        return CollectiveError(
            f"two threads use group {list(self._channel.route.ranks)}: {fault}.\n"
            "Make all of a group's collectives in one thread, or in an order that is the same on every rank."
        )


def _is_worker(thread: threading.Thread) -> bool:
    """Autograd's threads, which Python did not start, and our own act for whoever is waiting for them."""
    foreign = isinstance(thread, threading._DummyThread)
    return thread is not threading.main_thread() and not foreign and not thread.name.startswith(THREAD_PREFIX)


def _running() -> dict[threading.Thread, str]:
    """Names that are the same on all ranks that run one program: a thread's function, and its place among those."""
    running = {threading.main_thread(): _MAIN}
    with _naming:
        for thread in filter(_is_worker, threading.enumerate()):
            if thread not in _names:
                function = getattr(getattr(thread, "_target", None), "__qualname__", type(thread).__qualname__)
                _started[function] += 1
                _names[thread] = f"thread {_started[function]} of {function}"
            if not is_idle(thread):
                running[thread] = _names[thread]
    return running
