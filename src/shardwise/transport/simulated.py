"""A transport between the threads of one process. One rank runs at a time, and hands over when it must wait.

Since only the rank whose turn it is touches the simulation, nothing here needs a lock of its own.
"""

import heapq
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from queue import SimpleQueue
from typing import Any

import torch
from torch import Tensor

from shardwise.errors import CollectiveError
from shardwise.transport import calls
from shardwise.transport.arithmetic import reduce
from shardwise.transport.calls import Call, Site, describe
from shardwise.transport.group import Counts, Event, Fabric, Group
from shardwise.transport.recovery import Members, Notice, Recovery

Ranks = tuple[int, ...]
Context = tuple[Ranks, int]  # a group, and its epoch


@dataclass
class _Wait:
    site: Site
    missing: set[int]  # the ranks that have yet to act
    withdraw: Callable[[], object] = lambda: None  # takes the call back if it fails


@dataclass
class _Collective:
    """A collective that some members have reached. Both dicts are keyed by world rank."""

    missing: set[int]
    sites: dict[int, Site] = field(default_factory=dict)
    offers: dict[int, Any] = field(default_factory=dict)


class Simulation:
    """Decides whose turn it is: always the lowest rank that can go on.

    `save` is called when a rank hands over, and gives the function to call when its turn comes again.
    """

    def __init__(self, size: int, save: Callable[[], Callable[[], None]] = lambda: lambda: None) -> None:
        self.fabrics = [SimulatedFabric(self, rank, size) for rank in range(size)]
        self.unfinished: dict[Context, _Collective] = {}
        self.notices: dict[Members, dict[int, Notice]] = defaultdict(dict)
        self.mail: dict[tuple[Context, int, int], deque[tuple[bytes, list[Tensor]]]] = defaultdict(deque)
        self.finished = threading.Event()
        self.running = 0
        self._save = save
        self._turns = [SimpleQueue[None]() for _ in range(size)]
        self._ready = list(range(1, size))  # a heap
        self._waits: dict[int, _Wait] = {}
        self._errors: dict[int, CollectiveError] = {}
        self._fates: dict[int, str] = {}
        self._failed: int | None = None

    def start(self) -> None:
        self._turns[0].put(None)

    def begin(self, rank: int) -> bool:
        """Waits for the rank's first turn. False if the job has failed by then."""
        self._turns[rank].get()
        self.fabrics[rank].thread = threading.get_ident()
        return self._failed is None

    def fail(self, rank: int, fate: str) -> None:
        """Dooms the job: from now on, every call raises."""
        if self._failed is None:
            self._fates[rank] = fate
            self._failed = rank

    def end(self, rank: int) -> None:
        self._fates.setdefault(rank, "has ended")
        self.end_hopeless_waits()
        self._pass_turn()

    def end_hopeless_waits(self) -> None:
        for waiter, wait in list(self._waits.items()):
            error = self.fabrics[waiter].recovery.interruption(wait.missing) or self._lost_peer(waiter, wait)
            if error and waiter in self._waits:  # looking may have posted a notice, and so have woken it
                self.wake(waiter, error)

    def wait(self, rank: int, wait: _Wait) -> None:
        """Lets the others run until one of them wakes `rank`."""
        error = self.fabrics[rank].recovery.interruption(wait.missing) or self._lost_peer(rank, wait)
        self._waits[rank] = wait
        if error:
            self.wake(rank, error)
        self.hand_over(rank)

    def hand_over(self, rank: int) -> None:
        began = time.perf_counter()
        restore = self._save()
        self._pass_turn()
        self._turns[rank].get()
        restore()
        self.fabrics[rank].waited += time.perf_counter() - began
        if rank in self._errors:
            raise self._errors.pop(rank)

    def wake(self, rank: int, error: CollectiveError | None = None) -> None:
        wait = self._waits.pop(rank, None)
        if error is not None:
            self._errors[rank] = CollectiveError(*error.args)  # one each, since an exception collects a traceback
            if wait is not None:
                wait.withdraw()
        heapq.heappush(self._ready, rank)

    def wake_if_at(self, rank: int, call: str, group: Ranks) -> None:
        wait = self._waits.get(rank)
        if wait is not None and (wait.site.call, wait.site.group) == (call, group):
            self.wake(rank)

    def _lost_peer(self, rank: int, wait: _Wait) -> CollectiveError | None:
        peer = self._failed if self._failed is not None else min(wait.missing & self._fates.keys(), default=None)
        return None if peer is None else calls.lost_peer(rank, wait.site, peer, self._fates[peer])

    def _pass_turn(self) -> None:
        if not self._ready and self._waits:
            sites = {rank: w.site._replace(waits_for=tuple(sorted(w.missing))) for rank, w in self._waits.items()}
            error = calls.deadlock(sites)
            for rank in sites:
                self.wake(rank, error)
        if self._ready:
            self.running = heapq.heappop(self._ready)
            self._turns[self.running].put(None)
        else:
            self.finished.set()


class SimulatedFabric(Fabric):
    def __init__(self, simulation: Simulation, rank: int, size: int) -> None:
        super().__init__(rank, size)
        self.simulation = simulation
        self.recovery = SimulatedRecovery(self)
        self.groups: list[SimulatedGroup] = []
        self.thread: int | None = None  # the rank's own
        self.waited = 0.0  # seconds for which other ranks have run
        self._blocking_sends = False  # for tests: a send returns only once it is received, as it may with NCCL

    def _make_group(self, ranks: Ranks) -> Group:
        self.groups.append(SimulatedGroup(self, ranks))
        return self.groups[-1]

    def close(self) -> None:
        """Messages live in the simulation, so there is nothing left to deliver."""


class SimulatedRecovery(Recovery):
    def __init__(self, fabric: SimulatedFabric) -> None:
        super().__init__(fabric.rank)
        self._fabric, self._simulation = fabric, fabric.simulation

    def post(self, members: Members, notice: Notice) -> None:
        self._simulation.notices[members][self.rank] = notice
        self._simulation.end_hopeless_waits()

    def notices(self, members: Members, fresh: bool) -> list[Notice]:
        return list(self._simulation.notices[members].values())

    def renew(self, members: Members) -> None:
        for group in self._fabric.groups:
            if set(group.ranks).issubset(members):
                group.begin_epoch()

    def sweep(self, members: Members) -> None:
        self._fabric.group(members).exchange(b"", "recovery from a failed step")
        for key in list(self._simulation.mail):
            (ranks, epoch), _, receiver = key
            if receiver == self.rank and epoch < self.epoch(ranks):
                del self._simulation.mail[key]


class SimulatedGroup(Group):
    """The last member to reach a collective carries it out for all."""

    fabric: SimulatedFabric

    def __init__(self, fabric: SimulatedFabric, ranks: Ranks) -> None:
        super().__init__(fabric, ranks)
        self._simulation = fabric.simulation
        self.begin_epoch()

    def begin_epoch(self) -> None:
        self._context = self.ranks, self.fabric.recovery.epoch(self.ranks)
        self._calls = 0

    def all_reduce(
        self, xs: Sequence[Tensor], outs: Sequence[Tensor], op: str = "sum", scale: float = 1.0, note: Hashable = None
    ) -> None:
        def work(offers: list[Any]) -> None:
            for i in range(len(xs)):
                total = reduce([inputs[i] for inputs, _ in offers], op, scale)
                for _, outputs in offers:
                    outputs[i].copy_(total)

        self._synchronize(describe("all_reduce", xs, op=op, scale=scale, note=note), xs, (_raw(xs), _raw(outs)), work)

    def reduce_scatter(
        self,
        xs: Sequence[Tensor],
        outs: Sequence[Tensor],
        counts: Counts,
        op: str = "sum",
        scale: float = 1.0,
        note: Hashable = None,
    ) -> None:
        def work(offers: list[Any]) -> None:
            for i in range(len(xs)):
                total = reduce([inputs[i] for inputs, _ in offers], op, scale)
                for (_, outputs), share in zip(offers, total.split(list(counts[i])), strict=True):
                    _fill(outputs[i], share)

        call = describe("reduce_scatter", xs, op=op, scale=scale, counts=counts, note=note)
        self._synchronize(call, xs, (_raw(xs), _raw(outs)), work)

    def all_gather(self, xs: Sequence[Tensor], outs: Sequence[Tensor], counts: Counts, note: Hashable = None) -> None:
        def work(offers: list[Any]) -> None:
            for i in range(len(xs)):
                whole = torch.cat([inputs[i].view(n) for (inputs, _), n in zip(offers, counts[i], strict=True)])
                for _, outputs in offers:
                    _fill(outputs[i], whole)

        self._synchronize(describe("all_gather", xs, counts=counts, note=note), xs, (_raw(xs), _raw(outs)), work)

    def all_to_all(
        self, x: Tensor, out: Tensor, send_counts: Sequence[int], recv_counts: Sequence[int], note: Hashable = None
    ) -> None:
        def check(offers: list[Any], sites: dict[int, Site]) -> CollectiveError | None:
            sends, expects = [offer[2] for offer in offers], [offer[3] for offer in offers]
            return calls.check_shares(self.ranks, self._calls, sites, sends, expects)

        def work(offers: list[Any]) -> None:
            shares = [source.split(list(sends)) for source, _, sends, _ in offers]
            arrivals = [torch.cat(column) for column in zip(*shares, strict=True)]
            for offer, arrived in zip(offers, arrivals, strict=True):
                _fill(offer[1], arrived)

        self._synchronize(
            describe("all_to_all", [x], note=note), [x], (*_raw([x, out]), send_counts, recv_counts), work, check
        )

    def broadcast(self, xs: Sequence[Tensor], src: int, note: Hashable = None) -> None:
        def work(offers: list[Any]) -> None:
            for targets in offers:
                for target, source in zip(targets, offers[src], strict=True):
                    target.copy_(source)

        self._synchronize(describe("broadcast", xs, root=src, note=note), xs, _raw(xs), work)

    def barrier(self, note: Hashable = None) -> None:
        self._synchronize(describe("barrier", note=note), (), None, lambda offers: None)

    def exchange(self, data: bytes, name: str, note: Hashable = None) -> list[bytes]:
        def work(offers: list[Any]) -> None:
            everyones = [theirs for theirs, _ in offers]
            for _, inbox in offers:
                inbox.extend(everyones)

        received: list[bytes] = []
        self._synchronize(describe(name, note=note), [memoryview(data)], (bytes(data), received), work)
        return received

    def send(self, header: bytes, xs: Sequence[Tensor], dst: int) -> None:
        log = self._timer("send")
        rank, peer = self.fabric.rank, self.ranks[dst]
        queue = self._simulation.mail[self._context, rank, peer]
        queue.append((bytes(header), [x.clone() for x in _raw(xs)]))
        self._simulation.wake_if_at(peer, f"recv from rank {rank}", self.ranks)
        if self.fabric._blocking_sends:
            site = Site(f"send to rank {peer}", calls.user_line(), self.ranks)
            self._simulation.wait(rank, _Wait(site, {peer}, queue.clear))
        log(xs)

    def recv(self, src: int, allocate: Callable[[bytes], Sequence[Tensor]]) -> None:
        log = self._timer("recv")
        rank, peer = self.fabric.rank, self.ranks[src]
        queue = self._simulation.mail[self._context, peer, rank]
        while not queue:
            self._simulation.wait(rank, _Wait(Site(f"recv from rank {peer}", calls.user_line(), self.ranks), {peer}))
        header, sent = queue.popleft()
        if not queue:
            self._simulation.wake_if_at(peer, f"send to rank {rank}", self.ranks)
        targets = _raw(allocate(header))
        with torch.inference_mode():
            for target, source in zip(targets, sent, strict=True):
                _fill(target.view(torch.uint8), source.view(torch.uint8))
        log(sent)

    def _synchronize(
        self,
        call: Call,
        inputs: Sequence[Tensor | memoryview],
        offer: Any,
        work: Callable[[list[Any]], None],
        check: Callable[[list[Any], dict[int, Site]], CollectiveError | None] = lambda offers, sites: None,
    ) -> None:
        """Waits for the other members. If their calls agree, `work` has run once, on all the offers in member order."""
        if self.size == 1:
            with torch.inference_mode():
                return work([offer])
        log = self._timer(call.name)
        simulation, rank, context = self._simulation, self.fabric.rank, self._context
        self._calls += 1
        collective = simulation.unfinished.setdefault(context, _Collective(set(self.ranks)))
        collective.missing.remove(rank)
        collective.offers[rank] = offer
        site = collective.sites[rank] = Site(call, calls.user_line())
        if collective.missing:
            wait = _Wait(
                site._replace(group=self.ranks), collective.missing, lambda: simulation.unfinished.pop(context, 0)
            )
            simulation.wait(rank, wait)
            return log(inputs)

        del simulation.unfinished[context]
        offers = [collective.offers[member] for member in self.ranks]
        key = call.key()
        if all(isinstance(other.call, Call) and other.call.key() == key for other in collective.sites.values()):
            error = check(offers, collective.sites)
        else:
            error = calls.disagreement(self.ranks, self._calls, collective.sites)
        if error is None:
            with torch.inference_mode():  # the one mode that may write to any tensor, whatever mode its rank is in
                work(offers)
        for member in self.ranks:
            simulation.wake(member, error)
        simulation.hand_over(rank)
        return log(inputs)

    def _timer(self, op: str) -> Callable[[Sequence[Tensor | memoryview]], None]:
        if self.size > 1 and self.fabric.thread != threading.get_ident():  # every call begins here
            raise CollectiveError(
                f"a second thread of rank {self.fabric.rank} called {op}. The ranks of simulate take turns, so only a "
                "rank's own thread can communicate. Make the call there, or use sw.launch."
            )
        start, waited = time.perf_counter(), self.fabric.waited

        def log(payload: Sequence[Tensor | memoryview]) -> None:
            if self.fabric.logs and self.size > 1:
                nbytes, seconds = sum(x.nbytes for x in payload), time.perf_counter() - start
                event = Event(op, nbytes, "simulated", seconds, start, self.fabric.waited - waited)
                for events in self.fabric.logs:
                    events.append(event)

        return log


def _raw(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Flat views that autograd does not track. Refuses what the other transports would silently misread."""
    for tensor in tensors:
        if not tensor.is_contiguous() or tensor.is_conj() or tensor.is_neg():
            raise ValueError(f"A transport takes contiguous tensors, not one of strides {tensor.stride()}.")
    return [tensor.data.as_strided((tensor.numel(),), (1,)) for tensor in tensors]


def _fill(target: Tensor, source: Tensor) -> None:
    if (target.dtype, target.shape) != (source.dtype, source.shape):
        raise ValueError(
            f"{source.numel()} x {source.dtype} arrived for an output of {target.numel()} x {target.dtype}."
        )
    target.copy_(source)
