"""What shared memory and Gloo have in common: a channel runs a group's plans, and a pending call can be waited for."""

import contextlib
import pickle
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from torch import Tensor

from shardwise.errors import CollectiveError
from shardwise.transport import calls
from shardwise.transport.calls import Call, Site
from shardwise.transport.group import Event
from shardwise.transport.plans import Description, Plan, Route
from shardwise.transport.watch import TICK, Wait, Watch, backward_line

_WAIT_FOR_THE_REST = 2.0  # seconds after which a disagreement is reported without the members that have not come
_REPORT_AFTER = 30.0  # seconds after which a wait names the ranks that it is for


class Arrival(NamedTuple):
    """What a peer's call began with."""

    differs: bool
    line: str
    description: bytes


class Standing(NamedTuple):
    """Whom a call waits for, as world ranks."""

    absent: tuple[int, ...]  # have not made the call
    behind: tuple[int, ...]  # hold it up in some other way
    progress: int
    line: str


class Link(ABC):
    """This rank's connections of one kind, which all its channels of that kind share."""

    def __init__(self, watch: Watch) -> None:
        self.watch = watch
        self.logs: list[list[Event]] = []
        self.background: dict[Pending, None] = {}  # the calls that go on without a waiter, in order

    def tend(self, look: bool) -> None:
        """Ends the background calls that are over, and with `look` also those that are stuck for good."""
        for pending in list(self.background):
            if not pending.poll() and look and not pending.waiters:
                pending.look(None)

    def flush(self, fate: str) -> None:
        """Waits for the calls that peers may depend on, before the rank leaves with `fate`."""
        for pending in list(self.background):
            if pending.plan.kind != "recv":
                with contextlib.suppress(CollectiveError):
                    pending.wait()

    @abstractmethod
    def leave(self, fate: str) -> None: ...


class Channel(ABC):
    """A group's way to its members. Its collectives run in the order in which they were made."""

    transport: str

    def __init__(self, link: Link, route: Route, timeout: float) -> None:
        self.link = link
        self.route = route
        self.timeout = timeout
        self.watch = link.watch
        self.calls = 0
        self.broken: str | None = None

    @abstractmethod
    def start(self, plan: Plan, operands: tuple, tag: int = 0) -> "Pending | None":
        """Begins a call and never waits for a peer. None if it is already done."""

    def run(self, plan: Plan, operands: tuple, tag: int = 0) -> "Pending | None":
        """Makes a call and waits for it. Gives the ended call, or None if there is nothing more to know about it."""
        pending = self.start(plan, operands, tag)
        return pending and pending.finish()

    def repeat(self, key: object, x: object, out: object) -> bool | None:
        """As `Group.repeat`. It does nothing while `link.logs` are kept."""
        return None

    def remember(self, key: object, x: Tensor, out: Tensor, plan: Plan) -> None:  # noqa: B027
        """As `Group.remember`, for a collective that has just run."""

    def forget_calls(self) -> None:  # noqa: B027
        """Undoes every `remember`."""

    @abstractmethod
    def waited(self) -> float:
        """A clock that runs while this rank waits for its peers."""

    def give_up(self, reason: str) -> None:
        """After a call was left half made, the members no longer count their calls alike."""
        self.broken = self.broken or reason
        self.watch.give_up(self.route.context, self.broken)

    def abort(self, error: BaseException | None = None) -> None:
        """Fails the calls under way, the last first, so that none starts in the place of another."""
        self.give_up(self.broken or "it was aborted")
        for pending in reversed(list(self.link.background)):
            if pending.channel is self:
                pending.fail(error or self.refusal())

    def retire(self) -> None:
        """Another channel takes this one's place. Messages sent before the failed block may yet be asked for."""
        self.broken = self.broken or "its step failed"
        for pending in reversed(list(self.link.background)):
            if pending.channel is self and pending.plan.kind != "send":
                pending.fail(self.refusal())

    def leftovers(self) -> Any:  # noqa: B027
        """Stops all that a retired channel still does, and gives what the peers need to know for their `sweep`."""

    @abstractmethod
    def sweep(self, leftovers: Mapping[int, Any]) -> None:
        """Frees what a retired channel holds, given the `leftovers` of the members that have one, by world rank."""

    def refusal(self) -> CollectiveError:
        return CollectiveError(
            f"group {list(self.route.ranks)} can no longer be used on rank {self.watch.rank}, because an earlier call "
            f"on it did not end ({self.broken}). Mend that failure and start the job again."
        )


class Pending(ABC):
    """A call that has begun. It ends once, in whichever thread sees that first."""

    def __init__(self, channel: Channel, plan: Plan, number: int) -> None:
        self.channel = channel
        self.plan = plan
        self.number = number  # among the group's collectives, or else the message's tag
        self.ended = False
        self.error: BaseException | None = None
        self.guessed_wrong = False
        self.received: list[bytes] = []  # for an unsized plan, from each sender
        self.source: int | None = None  # the member that a receive from anyone heard from
        self.callbacks: list[Callable[[], None]] = []
        self.waiters = 0
        self._lock = threading.RLock()
        self._wait_number = next(channel.watch.numbers)
        self._progress = -1
        self._looked_at = time.monotonic()
        self._stalled = 0.0
        self._reported = False

    def poll(self) -> bool:
        """Whether the call has ended."""
        return self.ended

    @abstractmethod
    def advance(self, seconds: float) -> bool:
        """Waits up to `seconds`, and tells whether the call has ended."""

    @abstractmethod
    def standing(self) -> Standing: ...

    @abstractmethod
    def arrivals(self) -> Mapping[int, Arrival]:
        """By world rank, for the peers whose calls have been seen."""

    @abstractmethod
    def fate_of(self, rank: int) -> str | None:
        """What became of a peer, if it is gone."""

    @abstractmethod
    def is_unnoticed(self) -> bool:
        """Whether the call could be taken back as if it had never been made."""

    @abstractmethod
    def cancel(self) -> None:
        """Stops a failed call from touching its operands."""

    def when_ended(self, callback: Callable[[], None]) -> None:
        """Has `callback` called once the call has ended, well or not, even if nobody waits for it."""
        with self._lock:
            if not self.ended:
                self.callbacks.append(callback)
                return
        callback()

    def wait(self, timeout: float | None = None) -> None:
        """Raises what the call raised. After `timeout` seconds, if given, it raises and leaves the call running."""
        if not self.ended:
            self._wait(timeout)
        if self.error is not None:
            raise self.error

    def finish(self) -> "Pending":
        """Waits for a call whose operands the caller will use again, also if it is interrupted."""
        try:
            self.wait()
        except BaseException as error:
            self.fail(error)
            raise
        return self

    def _wait(self, timeout: float | None) -> None:
        deadline = time.monotonic() + (timeout or float("inf"))
        self.waiters += 1
        try:
            while not self.advance(min(TICK, self.channel.timeout, deadline - time.monotonic())):
                self.look(threading.get_ident())
                if time.monotonic() >= deadline and not self.ended:
                    raise self.channel.watch.timed_out(timeout or 0, self._site(self.standing()))
        finally:
            self.waiters -= 1
            self.channel.watch.forget(self._wait_number)

    def look(self, thread: int | None) -> None:
        """Fails the call if it is stuck for good. `thread` is the one that waits for it, if any."""
        standing, now = self.standing(), time.monotonic()
        if standing.progress != self._progress and self._progress >= 0:
            self._stalled = 0.0
        elif thread is not None or self.callbacks or self.plan.kind == "collective":  # a receive may be posted early
            self._stalled += min(now - self._looked_at, 1.0)  # more than that, and the whole job was suspended
        self._progress, self._looked_at = standing.progress, now
        site = self._site(standing._replace(line=backward_line(thread) or standing.line))
        error = self.disagreement() if self._stalled > _WAIT_FOR_THE_REST else None
        if error is None and thread is not None:
            error = self.channel.watch.interruption(site.waits_for)
        if error is None and (thread is not None or self.callbacks):
            wait = Wait(self._wait_number, site, self._needs(standing), standing.progress, thread)
            error = self.channel.watch.examine(wait, self.channel.route.context)
        error = error or self._lost_peer(site)
        if error is None and self._stalled >= self.channel.timeout:
            error = self.channel.watch.timed_out(self.channel.timeout, site)
        if error is not None and not self.advance(0):
            self.fail(self.disagreement() or error)
        elif thread is not None and site.waits_for and self._stalled >= _REPORT_AFTER and not self._reported:
            self._reported = True
            self.channel.watch.report(_REPORT_AFTER, site)

    def _from_anyone(self) -> bool:
        return self.plan.kind == "recv" and self.plan.phases[0].receives[0][0] is None

    def _needs(self, standing: Standing) -> tuple[frozenset[int], ...]:
        if self._from_anyone() and standing.absent:
            return tuple(frozenset([rank]) for rank in standing.absent)
        return (frozenset(standing.absent),)

    def _site(self, standing: Standing) -> Site:
        peers = standing.absent or standing.behind
        return Site(str(self.plan.call)[:300], standing.line, self.channel.route.ranks, peers)

    def _lost_peer(self, site: Site) -> CollectiveError | None:
        fates = {rank: fate for rank in site.waits_for if (fate := self.fate_of(rank))}
        if not fates or (self._from_anyone() and len(fates) < len(site.waits_for)) or self.advance(0):
            return None
        for rank in self._site(self.standing()).waits_for:  # again, since a peer may do its part and then leave
            if rank in fates:
                return calls.lost_peer(self.channel.watch.rank, site, rank, fates[rank])
        return None

    def disagreement(self, certain: bool = False) -> CollectiveError | None:
        """The error, if the calls seen so far differ. `certain` says that they do, perhaps only in their shares."""
        arrivals = self.arrivals()
        if not certain and not any(arrival.differs for arrival in arrivals.values()):
            return None
        ranks = self.channel.route.ranks
        everyone = {self.channel.watch.rank: Arrival(False, self.standing().line, self.plan.description), **arrivals}
        told: dict[int, Description] = {rank: pickle.loads(arrival.description) for rank, arrival in everyone.items()}
        sites = {rank: Site(told[rank].call, arrival.line) for rank, arrival in everyone.items()}
        if self.plan.kind != "collective":
            return calls.unfit_message(sites)
        if all(each.guess and _name(each.call) == self.plan.call.name for each in told.values()):
            return None
        shares = [each.shares for rank in ranks if (each := told.get(rank)) and each.shares]
        if len(shares) == len(ranks) and not any(arrival.differs for arrival in arrivals.values()):
            sends, expects = zip(*shares, strict=True)
            if error := calls.check_shares(ranks, self.number, sites, sends, expects):
                return error
        return calls.disagreement(ranks, self.number, sites)

    def end_in_disagreement(self) -> None:
        error = self.disagreement(certain=True)
        self.guessed_wrong = error is None
        self.end(error)

    def fail(self, error: BaseException) -> None:
        with self._lock:
            if self.ended or self.error is not None:
                return
            self.error = error  # before cancelling, which another thread may see as the end
        if not self.is_unnoticed() and not self.channel.broken:
            summary = str(error).partition("\n")[0].rstrip(".")
            self.channel.give_up(summary if isinstance(error, CollectiveError) else type(error).__name__)
            self.channel.abort(error)
        self.cancel()
        self.end(error)

    def end(self, error: BaseException | None) -> None:
        self.channel.link.background.pop(self, None)
        with self._lock:
            if self.ended:
                return
            self.error = self.error or error
            self.ended = True
        self.channel.watch.forget(self._wait_number)
        if self.callbacks:
            self.call_back()

    def call_back(self) -> None:
        busy, thread = self.channel.watch.busy, threading.get_ident()
        nested = thread in busy
        busy.add(thread)
        try:
            while self.callbacks:
                self.callbacks.pop(0)()
        finally:
            if not nested:
                busy.discard(thread)


def _name(call: Call | str) -> str:
    return call.name if isinstance(call, Call) else call.split()[0]
