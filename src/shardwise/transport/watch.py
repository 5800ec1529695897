"""Turns long waits into diagnoses. A waiting rank posts what it waits for on a board, and reads the others' posts."""

import itertools
import os
import sys
import threading
import time
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from types import FrameType
from typing import NamedTuple, Protocol

from shardwise._torch.distributed import is_autograd_engine
from shardwise.errors import CollectiveError
from shardwise.transport import calls
from shardwise.transport.calls import Site
from shardwise.transport.recovery import Notice

TICK = 0.2
"""Seconds between a waiting rank's looks at the board."""

THREAD_PREFIX = "shardwise"
"""Threads whose names begin so make no calls of their own accord."""

_BEATS = 3  # every rank of a cycle must have posted the same wait this often, so that nothing is still on its way
_PATIENCE_WITH_THREADS = 3.0  # a daemon thread might yet make the call that ends the wait
_STALE = 1.5  # a waiting rank that has not posted for this long is stopped
_POOL_LOOP = ("concurrent.futures.thread", "_worker")
_KEPT = 4  # of each kind of entry, so that a post stays small


class Wait(NamedTuple):
    """One call that cannot end yet."""

    number: int  # among this rank's long waits
    site: Site
    needs: tuple[frozenset[int], ...]  # it can go on once all the ranks of any one of these sets can
    progress: int = 0
    thread: int | None = None  # that is blocked in it


class Caller(NamedTuple):
    """Which thread made one of a group's collectives."""

    call: int
    thread: str
    running: frozenset[str]  # the rank's threads at that time


@dataclass
class Post:
    """All that one rank tells the others."""

    beat: int = 0
    waits: tuple[Wait, ...] = ()
    patience: float | None = None  # how long its waits must last to count; None while some thread of it still runs
    verdicts: list[tuple[set[tuple[int, int]], str]] = field(default_factory=list)  # (rank, wait number)s, and text
    given_up: dict[int, str] = field(default_factory=dict)  # the reason, by context
    counts: dict[Hashable, int] = field(default_factory=dict)  # calls made, where the transport cannot tell otherwise
    fate: str | None = None
    notices: dict[Hashable, Notice] = field(default_factory=dict)  # the latest failure of each kind of block
    callers: dict[int, tuple[Caller, ...]] = field(default_factory=dict)  # by context


class Board(Protocol):
    def write(self, post: Post) -> None: ...

    def read(self, rank: int) -> Post: ...

    def refresh(self, ranks: Iterable[int]) -> None:
        """Delivers what this rank has written, and brings what `read` gives for `ranks` up to date."""


class Watch:
    """One rank's side of the board."""

    def __init__(self, rank: int, board: Board) -> None:
        self.rank = rank
        self.board = board
        self.post = Post()
        self.numbers = itertools.count()
        self.busy: set[int] = set()  # our own threads, while they run the user's callbacks
        self.interruption: Callable[[Iterable[int]], CollectiveError | None] = lambda awaited: None
        self._waits: dict[int, Wait] = {}
        self._beats: dict[int, tuple[int, float]] = {}  # each rank's last beat, and when it was first seen
        self._suspects: dict[int, tuple[Wait, ...]] = {}
        self._sightings: dict[int, set[int]] = {}
        self._suspected_at = 0.0
        self._lock = threading.RLock()
        self._pid = os.getpid()

    def examine(self, wait: Wait, context: int) -> CollectiveError | None:
        """Posts `wait`, and gives the error if it can never end because of a deadlock or because a peer gave up."""
        with self._lock:
            self._waits[wait.number] = wait
            self._publish()
            posts = self._posts_from(wait.site.waits_for)
            for post in posts.values():
                if verdict := self.verdict_in(post, wait.number):
                    return verdict
            for peer in wait.site.waits_for:
                if reason := posts[peer].given_up.get(context):
                    return calls.lost_peer(self.rank, wait.site, peer, f"has given up on this group ({reason})")
            return self._deadlock(posts) if wait.thread is not None else None

    def verdict_in(self, post: Post, number: int) -> CollectiveError | None:
        """The deadlock that another rank found this rank's wait `number` to be part of."""
        for victims, text in post.verdicts:
            if (self.rank, number) in victims:
                return self._announce(victims, text)
        return None

    def _announce(self, victims: set[tuple[int, int]], text: str) -> CollectiveError:
        """Once this rank stops waiting the others no longer see a cycle, so they need to be told."""
        with self._lock:
            self.post.verdicts = [*self.post.verdicts[-1:], (victims, text[:8000])]
            self._publish()
        return CollectiveError(text)

    def forget(self, number: int) -> None:
        with self._lock:
            if self._waits.pop(number, None) is not None:
                self._publish()

    def give_up(self, context: int, reason: str) -> None:
        with self._lock:
            self.post.given_up = dict([*self.post.given_up.items(), (context, reason[:300])][-_KEPT:])
            self._publish()

    def sign(self, context: int, caller: Caller) -> None:
        """The one before it stays, since a peer may be a call behind."""
        with self._lock:
            latest = (*self.post.callers.pop(context, ())[-1:], caller)
            self.post.callers = dict([*self.post.callers.items(), (context, latest)][-4 * _KEPT :])
            self._publish()
        self.board.refresh(())

    def notify(self, key: Hashable, notice: Notice) -> None:
        with self._lock:
            self.post.notices[key] = notice
            self._publish()
        self.board.refresh(())

    def leave(self, fate: str) -> None:
        with self._lock:
            self.post.fate = self.post.fate or fate[:1000]
            self._publish()

    def timed_out(self, seconds: float, site: Site) -> CollectiveError:
        return calls.timed_out(seconds, *self._holdup(site))

    def report(self, seconds: float, site: Site) -> None:
        """Says for whom a long wait is, which may yet end well."""
        print(calls.still_waiting(self.rank, seconds, site, self._holdup(site)[1]), file=sys.stderr, flush=True)

    def _holdup(self, site: Site) -> tuple[dict[int, Site], Sequence[int]]:
        """Follows the waits to the ranks that hold everyone up. Gives the waits on the way, and those ranks."""
        with self._lock:
            posts = self._posts_from(site.waits_for)
            waiting = {rank: post.waits[0].site for rank, post in posts.items() if self._is_waiting(rank, post)}
            waiting[self.rank] = site
            return waiting, sorted(posts.keys() - waiting.keys()) or site.waits_for

    def _publish(self) -> None:
        waits = sorted(self._waits.values(), key=lambda wait: wait.thread is None)
        self.post.beat += 1
        self.post.waits = tuple({wait.needs: wait for wait in reversed(waits)}.values())[::-1]
        self.post.patience = self._patience({wait.thread for wait in waits})
        if os.getpid() == self._pid:  # a forked child does not speak for the rank
            self.board.write(self.post)

    def _patience(self, blocked: set[int | None]) -> float | None:
        running = [thread for thread in threading.enumerate() if thread.ident not in blocked]
        running = [thread for thread in running if not thread.name.startswith(THREAD_PREFIX) and not is_idle(thread)]
        # A thread in backward waits for autograd's, though it may have nodes on the CPU to run meanwhile.
        served = _in_backward() if any(map(_is_foreign, blocked)) else {}
        if self.busy - blocked or any(not (thread.daemon or thread.ident in served) for thread in running):
            return None
        return _PATIENCE_WITH_THREADS if running else 0.0

    def _posts_from(self, ranks: Iterable[int]) -> dict[int, Post]:
        """The posts of this rank, of `ranks`, of those whom they wait for, and so on."""
        posts = {self.rank: self.post}
        queue = [*ranks, *(rank for wait in self.post.waits for rank in wait.site.waits_for)]
        for rank in queue:
            if rank not in posts:
                post = posts[rank] = self.board.read(rank)
                if self._beats.get(rank, (None,))[0] != post.beat:
                    self._beats[rank] = post.beat, time.monotonic()
                if self._is_waiting(rank, post):
                    queue += [peer for wait in post.waits for peer in wait.site.waits_for]
        return posts

    def _is_waiting(self, rank: int, post: Post) -> bool:
        fresh = rank == self.rank or time.monotonic() - self._beats[rank][1] < _STALE
        return fresh and post.fate is None and any(wait.thread is not None for wait in post.waits)

    def _deadlock(self, posts: Mapping[int, Post]) -> CollectiveError | None:
        blocked = {
            rank: post.waits
            for rank, post in posts.items()
            if post.patience is not None and self._is_waiting(rank, post)
        }
        stuck = never_released(blocked)
        if stuck != self._suspects:
            self._suspects, self._sightings, self._suspected_at = stuck, {r: set() for r in stuck}, time.monotonic()
        for rank, beats in self._sightings.items():
            beats.add(posts[rank].beat)
        if self.rank not in stuck or any(len(beats) < _BEATS for beats in self._sightings.values()):
            return None
        if time.monotonic() - self._suspected_at < max(posts[rank].patience or 0.0 for rank in stuck):
            return None
        error = calls.deadlock({rank: waits[0].site for rank, waits in stuck.items()})
        victims = {(rank, wait.number) for rank, waits in stuck.items() for wait in waits if wait.thread is not None}
        return self._announce(victims, str(error))


def backward_line(thread: int | None) -> str | None:
    """For one of autograd's own threads, which run a backward on a GPU: the user's line that started it."""
    frames = [frame for ident, frame in _in_backward().items() if not _is_foreign(ident)] if _is_foreign(thread) else []
    return calls.user_line(frames[0]) if len(frames) == 1 else None


def _is_foreign(ident: int | None) -> bool:
    """Whether it is a thread that Python did not start."""
    own = (thread.ident for thread in threading.enumerate() if not isinstance(thread, threading._DummyThread))
    return ident is not None and ident not in own


def _in_backward() -> dict[int, FrameType]:
    frames = sys._current_frames()
    del frames[threading.get_ident()]  # holding its own frame would keep the callers' tensors until a collection
    return {ident: frame for ident, frame in frames.items() if is_autograd_engine(frame)}


def is_idle(thread: threading.Thread) -> bool:
    """Whether it is a ThreadPoolExecutor's, with nothing to do. Libraries leave those behind."""
    if thread is threading.current_thread():  # holding its own frame would keep the callers' tensors until a collection
        return False
    frame = sys._current_frames().get(thread.ident or 0)
    return frame is not None and (frame.f_globals.get("__name__"), frame.f_code.co_name) == _POOL_LOOP


def never_released(blocked: Mapping[int, tuple[Wait, ...]]) -> dict[int, tuple[Wait, ...]]:
    """Those of the `blocked` ranks that stay so, whatever all the other ranks go on to do."""
    stuck = dict(blocked)
    while released := [
        rank for rank, waits in stuck.items() if any(need.isdisjoint(stuck) for wait in waits for need in wait.needs)
    ]:
        for rank in released:
            del stuck[rank]
    return stuck
