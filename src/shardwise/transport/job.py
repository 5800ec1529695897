"""Joins the processes of a job: shared memory among the ranks of each host, and Gloo where that does not reach."""

import atexit
import contextlib
import os
import socket
import sys
import traceback
from collections import Counter
from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch.distributed as dist

from shardwise.transport import rendezvous
from shardwise.transport.channel import Channel, Link
from shardwise.transport.cpu_quota import within_quota
from shardwise.transport.gloo.channel import GlooChannel
from shardwise.transport.gloo.network import Network
from shardwise.transport.gloo.rounds import Hosts
from shardwise.transport.plans import Route, fingerprint
from shardwise.transport.shm.encoding import MAX_RANKS

if TYPE_CHECKING:
    from shardwise.transport.shm.channel import Endpoint

DEFAULT_TIMEOUT = 1800.0
_ASKED_FOR = "SHARDWISE_TRANSPORT=gloo"


class _Greeting(NamedTuple):
    host: str
    address: bytes  # where the rank would hand out its host's memory
    cores: frozenset[int]
    obstacle: str | None  # why it cannot use shared memory
    check: bool | None


class Job:
    """This process's connections. All of `ranks` make it together; after that, making a channel involves nobody."""

    def __init__(self, store: dist.Store, ranks: Sequence[int], rank: int) -> None:
        self.ranks, self.rank = tuple(ranks), rank
        self.users = 0
        self.left = False
        self._pid = os.getpid()
        self._names: Counter[str] = Counter()
        self.store = rendezvous.fresh_store(store, self.ranks, rank)
        self._endpoint: Endpoint | None = None

        with contextlib.ExitStack() as stack:
            greeting, listener = _greet(stack)
            greetings: dict[int, _Greeting] = self._gather("greeting", greeting)
            neighbours = [peer for peer in ranks if greetings[peer].host == greeting.host]
            obstacle = next(filter(None, (greetings[peer].obstacle for peer in neighbours)), None)
            if len(neighbours) > MAX_RANKS:
                obstacle = f"a host has more than {MAX_RANKS} ranks"
            if obstacle is None and listener is not None:
                obstacle = self._share_memory(listener, [greetings[peer] for peer in neighbours], neighbours)
        obstacles: dict[int, str | None] = self._gather("obstacle", obstacle)

        self._neighbours = frozenset(neighbours)
        self._hosts = {peer: greeting.host for peer, greeting in greetings.items()}
        wishes = {greeting.check for greeting in greetings.values()}
        self._check = True if True in wishes else False if False in wishes else None
        if self._endpoint is not None and any(obstacles[peer] for peer in neighbours):
            self._endpoint.leave("uses Gloo")
            self._endpoint = None
        elif self._endpoint is not None:
            self._endpoint.allow_single_copy()
        needs_gloo = len(neighbours) < len(ranks) or any(obstacles.values())
        self._network = Network(self.store, self.ranks, rank) if needs_gloo else None
        self.logs = (self._endpoint or self._network).logs  # type: ignore[union-attr]
        unasked = [(peer, reason) for peer, reason in obstacles.items() if reason and reason != _ASKED_FOR]
        if unasked and unasked[0][0] == rank:
            print(f"shardwise: using Gloo, which is slower than shared memory: {unasked[0][1]}.", file=sys.stderr)
        atexit.register(self._finish)

    def _gather(self, name: str, value: object) -> dict[int, Any]:
        rendezvous.publish(self.store, name, self.rank, value)
        return rendezvous.collect(self.store, name, self.ranks, self.rank)

    def _share_memory(self, listener: socket.socket, greetings: list[_Greeting], ranks: list[int]) -> str | None:
        from shardwise.transport.shm import segment
        from shardwise.transport.shm.channel import Endpoint, core_bytes

        try:
            first = self.rank == ranks[0]
            descriptor = segment.hand_out(listener, len(ranks) - 1) if first else segment.fetch(greetings[0].address)
            cores = within_quota(len(frozenset().union(*(greeting.cores for greeting in greetings))))
            memory = segment.Segment(descriptor, ranks, self.rank, core_bytes(len(ranks)))
            self._endpoint = Endpoint(memory, self.rank, cores)
        except OSError as error:
            return f"memory could not be shared ({error})"
        return None

    def name_for(self, purpose: str) -> str:
        """A name that is new here, and the same on all ranks that have asked as often for this `purpose`."""
        self._names[purpose] += 1
        return f"{purpose}/{self._names[purpose]}"

    def checks(self, ranks: Sequence[int]) -> bool:
        """Whether the calls of a group are compared even where that takes a round of its own."""
        return self._neighbours.issuperset(ranks) if self._check is None else self._check

    def link(self, ranks: Sequence[int]) -> Link:
        """The connections that reach all of `ranks`."""
        link = self._endpoint if self._endpoint is not None and self._neighbours.issuperset(ranks) else self._network
        assert link is not None
        return link

    def channel(self, ranks: Sequence[int], name: Hashable, timeout: float) -> Channel:
        """The channel that the members of `ranks` get who ask for the same `name`."""
        route = Route(tuple(ranks), ranks.index(self.rank), fingerprint((name, tuple(ranks))))
        if self._endpoint is not None and self.link(ranks) is self._endpoint:
            from shardwise.transport.shm.channel import ShmChannel

            return ShmChannel(self._endpoint, route, timeout)
        assert self._network is not None
        hosts = Hosts([self._hosts[peer] for peer in ranks], route.index)
        return GlooChannel(self._network, route, hosts, timeout, self.checks(ranks))

    def release(self) -> None:
        """One user is done. After the last, delivers what is still queued and leaves."""
        self.users -= 1
        if not self.users:
            self._finish()

    def leave(self, fate: str, flush: bool = False) -> None:
        if self.left or self._pid != os.getpid():  # a forked child is not the rank
            return
        self.left = True
        atexit.unregister(self._finish)
        for link in filter(None, (self._endpoint, self._network)):
            try:
                if flush:
                    link.flush(fate)
            finally:
                link.leave(fate)

    def _finish(self) -> None:
        if (error := uncaught_error()) is None:
            self.leave("has exited or left the job", flush=True)
        else:
            self.leave(f"raised {''.join(traceback.format_exception_only(error)).splitlines()[0]}")


def uncaught_error() -> BaseException | None:
    """The exception with which this process is ending."""
    return None if hasattr(sys, "ps1") else getattr(sys, "last_value", None)


def _greet(stack: contextlib.ExitStack) -> tuple[_Greeting, socket.socket | None]:
    choice, check = os.environ.get("SHARDWISE_TRANSPORT") or "shm", os.environ.get("SHARDWISE_CHECK") or None
    if choice not in ("shm", "gloo"):
        raise ValueError(f"SHARDWISE_TRANSPORT is shm or gloo, not {choice!r}.")
    if check not in (None, "0", "1"):
        raise ValueError(f"SHARDWISE_CHECK is 1 or 0, not {check!r}.")
    wish = None if check is None else check == "1"
    greeting = _Greeting(socket.gethostname(), b"", frozenset(), "this is not Linux", wish)
    if sys.platform != "linux":
        return greeting, None
    from shardwise.transport.shm import segment

    try:
        greeting = greeting._replace(host=segment.host_identity(), cores=frozenset(os.sched_getaffinity(0)))
        if choice == "gloo":
            return greeting._replace(obstacle=_ASKED_FOR), None
        import shardwise.transport.shm.channel  # noqa: F401

        listener = stack.enter_context(segment.listen())
    except ImportError:
        return greeting._replace(obstacle="the C core is not built (install a C compiler, then reinstall)"), None
    except OSError as error:
        return greeting._replace(obstacle=f"memory could not be shared ({error})"), None
    return greeting._replace(address=listener.getsockname(), obstacle=None), listener


_shared: tuple[Job, dist.ProcessGroup] | None = None


def share(job: Job, world: dist.ProcessGroup) -> None:
    """Lets all later users of the process group `world` use `job`, so that one watch sees all of a rank's waits."""
    global _shared
    _shared = job, world


def shared() -> Job | None:
    """The job that spans the present torch.distributed world, if there is one."""
    return _shared[0] if _shared is not None and _shared[1] is dist.group.WORLD and not _shared[0].left else None
