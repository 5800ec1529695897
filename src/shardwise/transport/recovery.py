"""Lets a block of calls fail on all its ranks together, and leaves their groups fit for the next one.

A rank that fails posts a notice, moves its groups on to a new epoch, and raises without waiting for anyone. Calls of
different epochs never meet. The other ranks find the notice when they wait or leave the block, and do the same. What
the old epoch left behind is dropped when they next enter a block, since only then has each of them stopped sending.
"""

import time
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable, Iterator
from types import TracebackType
from typing import NamedTuple

from shardwise.errors import CollectiveError

Members = tuple[int, ...]
"""The world ranks of a block, in ascending order."""

_LONGEST_MESSAGE = 4000


class Notice(NamedTuple):
    """An exception that left a block."""

    block: int  # counted from 1 among the blocks of these members
    secondhand: bool  # a CollectiveError may be no more than the sign of another failure, so it sorts last
    time: float
    rank: int
    classes: tuple[tuple[str, str], ...]  # the module and name of its class, then of the bases
    message: str
    missed_by: int | None = None  # a rank that had already finished the block

    @classmethod
    def of(cls, error: Exception, rank: int, block: int) -> "Notice":
        classes = tuple((each.__module__, each.__qualname__) for each in type(error).__mro__)
        return cls(block, isinstance(error, CollectiveError), time.time(), rank, classes, str(error)[:_LONGEST_MESSAGE])

    def __str__(self) -> str:
        return f"rank {self.rank} raised {self.classes[0][1].rpartition('.')[2]}: {self.message}".removesuffix(": ")

    def rebuilt(self) -> Exception:
        """An exception that says this, of the failure's class or else of its nearest base that can."""
        known = {(each.__module__, each.__qualname__): each for each in _subclasses(Exception)}
        for kind in filter(None, map(known.get, self.classes)):
            try:
                error = kind(str(self))
                if f"rank {self.rank} raised" in str(error):
                    return error
            except Exception:  # it takes other arguments
                continue
        return CollectiveError(str(self))


class Recovery(ABC):
    """One rank's blocks. A transport says how notices travel and how its groups are renewed."""

    def __init__(self, rank: int) -> None:
        self.rank = rank
        self._entered: Counter[Members] = Counter()
        self._failed: dict[Members, int] = {}  # the last block that this rank knows to have failed
        self._renewals: Counter[Members] = Counter()
        self._unswept: set[Members] = set()
        self._inside: Members | None = None
        self._depth = 0
        self._interruption: Notice | None = None
        self._fatal: str | None = None

    @abstractmethod
    def post(self, members: Members, notice: Notice) -> None:
        """Replaces this rank's notice to `members`."""

    @abstractmethod
    def notices(self, members: Members, fresh: bool) -> list[Notice]:
        """The members' latest notices. Unless `fresh`, they may be those of a moment ago."""

    @abstractmethod
    def renew(self, members: Members) -> None:
        """Ends this rank's calls on the groups among `members`, and moves these on to their present `epoch`."""

    @abstractmethod
    def sweep(self, members: Members) -> None:
        """Waits for all the members, and drops what is left of the earlier epochs of the groups among them."""

    def epoch(self, ranks: Iterable[int]) -> int:
        """How often the group of `ranks` has been renewed."""
        group = set(ranks)
        return sum(count for members, count in self._renewals.items() if group.issubset(members))

    def enter(self, members: Members) -> None:
        if not self._depth:
            if self._fatal is not None:
                raise CollectiveError(self._fatal)
            if members in self._unswept:
                self._rejoin(members)
            self._entered[members] += 1
            self._inside, self._interruption = members, None
        self._depth += 1

    def leave(self, error: BaseException | None) -> None:
        """Raises in the place of `error` if another member's failure is the reason to leave."""
        self._depth -= 1
        members = self._inside
        if self._depth or members is None:
            return
        try:
            if error is not None and not isinstance(error, Exception):
                return
            interrupted = self._interruption
            notice = self._find(members, fresh=True) or interrupted
        finally:
            self._inside = None
        if self._fatal is not None:
            if error is not None and str(error) == self._fatal:
                return
            raise CollectiveError(self._fatal)
        own = error is not None and interrupted is None
        if (
            error is not None
            and own
            and (notice is None or notice.secondhand or not isinstance(error, CollectiveError))
        ):
            self._fail(members, Notice.of(error, self.rank, self._entered[members]))
        elif notice is not None:
            self._fail(members, notice)
            raise notice.rebuilt() from error if isinstance(error, CollectiveError) else CollectiveError(str(notice))

    def interruption(self, awaited: Iterable[int]) -> CollectiveError | None:
        """The error that ends a wait for the ranks `awaited`, if a block that any of them shares has failed."""
        for members in list(self._entered):
            if not set(members).isdisjoint(awaited):
                notice = self._find(members, fresh=False)
                if self._fatal is not None:
                    return CollectiveError(self._fatal)
                if notice is not None:
                    self._interruption = notice
                    return CollectiveError(str(notice))
        return None

    def _rejoin(self, members: Members) -> None:
        try:
            self.sweep(members)
        except CollectiveError:
            self._find(members, fresh=True)  # a member that has missed the failure may be gone by now
            if self._fatal is None:
                raise
            raise CollectiveError(self._fatal) from None
        self._unswept.remove(members)

    def _find(self, members: Members, fresh: bool) -> Notice | None:
        """The first failure of the block that this rank is in. One that a member has missed is fatal."""
        entered, found = self._entered[members], []
        for notice in self.notices(members, fresh) if self._fatal is None else ():
            if notice.missed_by is None and not self._failed.get(members, 0) < notice.block <= entered:
                continue
            if notice.missed_by is None and members == self._inside and notice.block == entered:
                found.append(notice)
                continue
            missed = notice if notice.missed_by is not None else notice._replace(missed_by=self.rank)
            self._fatal = (
                f"{missed}\nRank {missed.missed_by} had already finished that step, so the ranks no longer hold the "
                "same state. Start the job again from a checkpoint."
            )
            self.post(members, missed)
            return None
        return min(found, default=None)

    def _fail(self, members: Members, notice: Notice) -> None:
        self.post(members, notice)
        self._failed[members] = notice.block
        self._renewals[members] += 1
        self._unswept.add(members)
        self.renew(members)


class Block:
    """What `Group.recovering` gives. A generator in its place could not pass on a StopIteration."""

    def __init__(self, recovery: Recovery, ranks: Iterable[int]) -> None:
        self._recovery, self._members = recovery, tuple(sorted(ranks))

    def __enter__(self) -> None:
        self._recovery.enter(self._members)

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        self._recovery.leave(error)


def _subclasses(kind: type[Exception]) -> Iterator[type[Exception]]:
    yield kind
    for each in kind.__subclasses__():
        yield from _subclasses(each)
