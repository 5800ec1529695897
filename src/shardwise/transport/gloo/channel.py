"""Runs plans over Gloo: between hosts, and wherever the C core is missing.

All groups send over one set of connections, told apart by tags. So making a group involves nobody and costs nothing,
and every dtype, op and unequal split gives the same bits as in shared memory.
"""

import contextlib
import functools
import pickle
import queue
import threading
import time
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from shardwise.errors import CollectiveError
from shardwise.transport import arithmetic, calls
from shardwise.transport.channel import Arrival, Channel, Link, Pending, Standing
from shardwise.transport.gloo.lanes import Lanes
from shardwise.transport.gloo.store_board import StoreBoard
from shardwise.transport.plans import Phase, Plan, Route, Spans, fingerprint, size_of
from shardwise.transport.watch import TICK, Watch

_NEVER = timedelta(days=365)  # Gloo answers a timeout by closing every connection, so the watch keeps the time instead
_UNUSED_TAG = 2**31 - 1
_HEADER_BYTES = 4096 + 512

Begun = dict[tuple[bool, int, int], tuple[int, int]]
"""By whether they are sends, the peer and the tag: how many transfers Gloo was given, and the bytes of the last."""


class Network(Link):
    """This rank's connections to all the ranks of its job."""

    def __init__(self, store: dist.Store, ranks: Sequence[int], rank: int) -> None:
        self.ranks = ranks
        self.places = {member: place for place, member in enumerate(ranks)}
        self.lanes = Lanes()
        self.board = StoreBoard(store, rank, self.lanes)
        super().__init__(Watch(rank, self.board))
        self.gloo: Any = dist.ProcessGroupGloo(dist.PrefixStore("gloo", store), self.places[rank], len(ranks), _NEVER)
        self.to_self: dict[int, queue.SimpleQueue[Tensor]] = defaultdict(queue.SimpleQueue)
        self.waited = 0.0
        self.left = threading.Event()
        self.lanes.submit("courier", self._serve)

    def _serve(self) -> None:
        while not self.left.wait(TICK):
            self.tend(look=True)

    def flush(self, fate: str) -> None:
        self.watch.leave(fate)  # first, or two ranks with unread messages would wait for each other
        super().flush(fate)

    def leave(self, fate: str) -> None:
        self.left.set()
        self.watch.leave(fate)
        self.board.close()
        # A thread that comes back from C++ while Python shuts down aborts the process. So the lanes must end now.
        if not self.lanes.drain(0.1):
            self._hang_up()
            self.lanes.drain(2.0)

    def _hang_up(self) -> None:
        """Gloo has no call for this, but a wait that times out closes every connection."""
        with contextlib.suppress(RuntimeError):
            self.gloo.recv_anysource([torch.empty(1, device="cpu")], _UNUSED_TAG).wait(timedelta(milliseconds=1))


class GlooChannel(Channel):
    transport = "gloo"

    def __init__(self, network: Network, route: Route, timeout: float, check: bool) -> None:
        super().__init__(network, route, timeout)
        self.network = network
        self.check = check
        self.begun: Begun = {}
        self.posting = threading.Lock()
        self.streams: set[Hashable] = set()

    def start(self, plan: Plan, operands: tuple, tag: int = 0) -> Pending | None:
        if self.broken or self.network.left.is_set():
            self.broken = self.broken or "the rank has left the job"
            raise self.refusal()
        views = [_bytes_of(operand) for operand in operands]
        if plan.kind == "send":  # Gloo sends nothing until the receiver asks for it
            views = [view.clone() for view in views]
        if plan.kind == "collective":
            tag = self.calls = self.calls + 1
        pending = GlooPending(self, plan, tag, views)
        self.network.background[pending] = None
        self.network.lanes.submit((plan.kind, pending.stream), pending.carry_out)
        return None if plan.kind == "send" else pending

    def waited(self) -> float:
        return self.network.waited

    def begin(self, sending: bool, data: Tensor, rank: int, tag: int) -> Any:
        """Gives Gloo one transfer. It needs `posting`."""
        self.begun[sending, rank, tag] = self.begun.get((sending, rank, tag), (0, 0))[0] + 1, len(data)
        return (self.network.gloo.send if sending else self.network.gloo.recv)([data], self.network.places[rank], tag)

    def leftovers(self) -> Begun:
        for pending in reversed(list(self.link.background)):
            if pending.channel is self:
                pending.fail(self.refusal())
        with self.posting:
            return dict(self.begun)

    def sweep(self, leftovers: Mapping[int, Begun]) -> None:
        """Gloo cannot take a transfer back. So each gets its other half, which frees its lane and its buffers."""
        works = []
        for rank, begun in leftovers.items():
            for (sent, peer, tag), (count, nbytes) in begun.items():
                if peer == self.watch.rank and count > self.begun.get((not sent, rank, tag), (0, 0))[0]:
                    data = torch.empty(nbytes if sent else 0, dtype=torch.uint8, device="cpu")
                    works.append(self.begin(not sent, data, rank, tag))
        for work in works:
            self.network.lanes.submit(self, functools.partial(_await_quietly, work))
        for key in self.streams:
            self.watch.post.counts.pop(key, None)
        for tag in self.network.to_self.keys() & self.streams:
            self.network.to_self.pop(tag).put(torch.empty(0, dtype=torch.uint8, device="cpu"))


class _Hangup(Exception):
    """The connection to a rank is closed."""

    def __init__(self, rank: int) -> None:
        self.rank = rank


class _Abandoned(Exception):
    """The call has failed meanwhile."""


class GlooPending(Pending):
    channel: GlooChannel

    def __init__(self, channel: GlooChannel, plan: Plan, number: int, views: list[Tensor]) -> None:
        super().__init__(channel, plan, number)
        self._network = channel.network
        self._views = views
        self._ranks = channel.route.ranks
        self._line = calls.user_line()
        self._arrivals: dict[int, Arrival] = {}
        self._steps = 0
        self._awaited: tuple[int, ...] = ()
        self._over = threading.Event()

        context, me, phase = channel.route.context, channel.route.index, plan.phases[0]
        if plan.kind == "collective":
            self.stream: Hashable = context
            self._tag = fingerprint(context) % (2**30 - 1) * 2
        else:
            ends = (me, phase.sends[0][0][0]) if plan.kind == "send" else (phase.receives[0][0], me)
            self.stream = (context, *ends, number)
            self._tag = fingerprint((context, number)) % (2**30 - 1) * 2
        # Gloo does not say whether a peer is absent or its data slow. The counts of calls on the board do.
        counts = channel.watch.post.counts
        self._count = counts[plan.kind, self.stream] = counts.get((plan.kind, self.stream), 0) + 1
        channel.streams.update(((plan.kind, self.stream), self._tag, self._tag + 1))

    # On a lane

    def carry_out(self) -> None:
        try:
            for phase in self.plan.phases:
                if self.error is None and not self._run(phase):
                    return self.end_in_disagreement()
            self.end(None)
        except _Abandoned:
            self.end(None)
        except _Hangup as hangup:
            self._network.board.read(hangup.rank)
            self._network.board.flush()
            fate = self.fate_of(hangup.rank) or "was killed, crashed or cannot be reached"
            site = self._site(self.standing())._replace(waits_for=(hangup.rank,))
            verdict = self.channel.watch.verdict_in(self._network.board.read(hangup.rank), self._wait_number)
            self.fail(verdict or calls.lost_peer(self.channel.watch.rank, site, hangup.rank, fate))
        except BaseException as error:
            self.fail(error)
        return None

    def _run(self, phase: Phase) -> bool:
        """False if the members disagree."""
        senders = [member for member, _ in phase.receives]
        sizes = [size_of(spans) for _, spans in phase.receives]
        agreed = True
        if phase is self.plan.phases[0] and (self.channel.check or self.plan.unsized or self.plan.kind != "collective"):
            agreed, senders, sizes = self._compare(phase)
            if not agreed and self.plan.kind == "collective":
                return False

        outgoing = [
            (member, data) for members, spans in phase.sends for data in [self._pack(spans)] for member in members
        ]
        landings = [
            self._landing(spans, size, outgoing)
            if agreed and phase.op is None
            else torch.empty(size, dtype=torch.uint8)
            for (_, spans), size in zip(phase.receives, sizes, strict=True)
        ]
        own = self._pack(phase.source)
        if any(_overlap(own, landing) for landing in landings):
            own = own.clone()
        self._transfer(outgoing, list(zip(senders, landings, strict=True)), self._tag + 1)
        if not agreed:
            return False
        if self.plan.unsized:
            self.received = [landing.numpy().tobytes() for landing in landings]
        elif phase.op is not None:
            self._reduce(phase, [*landings[: self.channel.route.index], own, *landings[self.channel.route.index :]])
        else:
            for spans, data in [(phase.target, own), *zip((s for _, s in phase.receives), landings, strict=True)]:
                for view, part in zip(self._slices(spans), _split(data, spans), strict=True):
                    if view.data_ptr() != part.data_ptr():
                        view.copy_(part)
        return True

    def _compare(self, phase: Phase) -> tuple[bool, list[Any], list[int]]:
        """Trades headers. Gives whether they agree, and who sends how many bytes."""
        plan, outgoing = self.plan, []
        for members, spans in phase.sends:
            data = pickle.dumps((plan.digest, plan.balance, size_of(spans), self._line[-200:], plan.description))
            outgoing += [(member, _bytes_of(data)) for member in members]
        incoming = [(member, torch.zeros(_HEADER_BYTES, dtype=torch.uint8)) for member, _ in phase.receives]
        senders = self._transfer(outgoing, incoming, self._tag)
        balance, sizes = plan.balance, []
        for member, (_, header) in zip(senders, incoming, strict=True):
            digest, theirs, size, line, description = pickle.loads(header.numpy().tobytes())
            self._arrivals[self._ranks[member]] = Arrival(digest != plan.digest, line, description)
            self.source, balance = member, balance + theirs
            sizes.append(size)
        agreed = balance % 2**64 == 0 and not any(arrival.differs for arrival in self._arrivals.values())
        return agreed, senders, sizes

    def _transfer(self, outgoing: list[tuple[int, Tensor]], incoming: list[tuple[Any, Tensor]], tag: int) -> list[int]:
        """Gives the members that `incoming` came from."""
        network, me, started = self._network, self.channel.route.index, time.perf_counter()
        gloo, senders, works = network.gloo, [member for member, _ in incoming], []
        rank = self._ranks[me]
        try:
            for place, (member, data) in enumerate(incoming):
                if member is None:
                    work = gloo.recv_anysource([data], tag)
                    work.wait(_NEVER)
                    senders[place] = self._ranks.index(network.ranks[work.source_rank()])
                elif member == me:
                    sent = network.to_self[tag].get()
                    data[: len(sent)] = sent
                elif len(data):
                    rank = self._ranks[member]
                    works.append((rank, self._begin(False, data, rank, tag)))
            for member, data in outgoing:
                rank = self._ranks[member]
                if member == me:
                    network.to_self[tag].put(data)
                elif len(data):
                    works.append((rank, self._begin(True, data, rank, tag)))
            for rank, work in works:
                self._awaited = (rank,)
                if work is not None:
                    work.wait(_NEVER)
                self._steps += 1
        except RuntimeError as error:
            raise _Hangup(rank) from error
        if self.error is not None:
            raise _Abandoned
        if tag == self._tag and self.plan.kind != "send":  # the round of headers ends when the last peer arrives
            network.waited += time.perf_counter() - started
        return senders

    def _begin(self, sending: bool, data: Tensor, rank: int, tag: int) -> Any:
        """None once the call has failed, since its operands are no longer its own."""
        with self.channel.posting:
            return None if self.error is not None else self.channel.begin(sending, data, rank, tag)

    def _slices(self, spans: Spans) -> list[Tensor]:
        return [
            self._views[operand][start * dtype.itemsize : (start + length) * dtype.itemsize]
            for operand, start, length, dtype in spans
        ]

    def _pack(self, spans: Spans) -> Tensor:
        slices = self._slices(spans) or [torch.empty(0, dtype=torch.uint8)]
        return slices[0] if len(slices) == 1 else torch.cat(slices)

    def _landing(self, spans: Spans, size: int, outgoing: list[tuple[int, Tensor]]) -> Tensor:
        """The output itself where that is safe, or else a buffer."""
        if len(spans) == 1 and self.plan.kind == "collective":
            [view] = self._slices(spans)
            if not any(_overlap(view, data) for _, data in outgoing):
                return view
        return torch.empty(size, dtype=torch.uint8)

    def _reduce(self, phase: Phase, parts: list[Tensor]) -> None:
        columns = zip(*(_split(part, phase.target) for part in parts), strict=True)
        for span, view, column in zip(phase.target, self._slices(phase.target), columns, strict=True):
            if span.length:
                values = [arithmetic.viewed(data, span.dtype) for data in column]
                total = arithmetic.reduce(values, phase.op or "", self.plan.scale)
                view.copy_(total.view(torch.uint8))

    # For whoever waits

    def advance(self, seconds: float) -> bool:
        return self.ended or self._over.wait(max(seconds, 0)) or self.ended

    def end(self, error: BaseException | None) -> None:
        super().end(error)
        self._over.set()

    def call_back(self) -> None:
        # Elsewhere, since a callback may make a call on this very lane and wait for it.
        self._network.lanes.submit((self.channel, "callbacks"), super().call_back)

    def standing(self) -> Standing:
        board, phase = self._network.board, self.plan.phases[0]
        if self.plan.kind == "send":
            return Standing((self._ranks[phase.sends[0][0][0]],), (), self._steps, self._line)
        members = [member for member, _ in phase.receives]
        peers = [self._ranks[m] for m in (self.channel.route.others if None in members else members) if m is not None]
        key = ("collective" if self.plan.kind == "collective" else "send", self.stream)
        if self._from_anyone():  # it has no one stream to count on, so only a peer's end or the timeout stops it
            return Standing((), tuple(peers), self._steps, self._line)
        absent = tuple(rank for rank in peers if board.read(rank).counts.get(key, 0) < self._count)
        return Standing(absent, self._awaited, self._steps, self._line)

    def arrivals(self) -> Mapping[int, Arrival]:
        return dict(self._arrivals)

    def fate_of(self, rank: int) -> str | None:
        return self._network.board.read(rank).fate

    def _lost_peer(self, site: calls.Site) -> CollectiveError | None:
        # A rank that is leaving still delivers the calls that it made.
        return super()._lost_peer(site) if self.standing().absent else None

    def is_unnoticed(self) -> bool:
        return False  # Gloo cannot take a receive back

    def cancel(self) -> None:
        """The lane sees `error`, and writes nothing more."""


def _await_quietly(work: Any) -> None:
    with contextlib.suppress(RuntimeError):  # the next call finds a lost peer
        work.wait(_NEVER)


def _bytes_of(operand: Tensor | bytes) -> Tensor:
    """The operand's memory as a tensor of bytes, which any thread may write whatever its grad mode."""
    with torch.inference_mode(False):
        view = torch.empty(0, dtype=torch.uint8, device="cpu")
        if isinstance(operand, bytes):
            return torch.frombuffer(bytearray(operand), dtype=torch.uint8) if operand else view
        if not operand.is_cpu or not operand.is_contiguous():
            raise ValueError("Gloo carries contiguous CPU tensors only.")
        if not operand.numel():
            return view
        start = operand.storage_offset() * operand.itemsize
        return view.set_(operand.untyped_storage(), start, (operand.nbytes,))  # type: ignore[call-overload]


def _split(data: Tensor, spans: Spans) -> Sequence[Tensor]:
    return data.split([size_of([span]) for span in spans]) if spans else ()


def _overlap(a: Tensor, b: Tensor) -> bool:
    return a.data_ptr() < b.data_ptr() + len(b) and b.data_ptr() < a.data_ptr() + len(a)
