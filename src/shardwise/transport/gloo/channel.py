"""Runs plans over Gloo: between hosts, and wherever the C core is missing.

All groups send over one set of connections, told apart by tags. So making a group involves nobody and costs nothing,
every dtype, op and unequal split works, and a call that a failed step left half made can be swept up.
"""

import contextlib
import functools
import pickle
import threading
import time
from collections import deque
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from shardwise.errors import CollectiveError
from shardwise.transport import arithmetic, calls
from shardwise.transport.channel import Arrival, Channel, Pending, Standing
from shardwise.transport.gloo.network import NEVER, Network
from shardwise.transport.gloo.rounds import SCRATCH, Hosts, Round, stages_of
from shardwise.transport.group import Finish, finished
from shardwise.transport.plans import Phase, Plan, Route, Spans, cached, fingerprint, size_of

_HEADER_BYTES = 4096 + 512

Begun = dict[tuple[bool, int, int], tuple[int, int]]
"""By whether they are sends, the peer and the tag: how many transfers Gloo was given, and the bytes of the last."""


class GlooChannel(Channel):
    transport = "gloo"

    def __init__(self, network: Network, route: Route, hosts: Hosts, timeout: float, check: bool) -> None:
        super().__init__(network, route, timeout)
        self.network = network
        self.hosts = hosts
        self.check = check
        self.begun: Begun = {}
        self.posting = threading.Lock()
        self.streams: set[Hashable] = set()

    def start(self, plan: Plan, operands: tuple, tag: int = 0) -> Pending | None:
        if self.broken or self.network.left.is_set():
            self.broken = self.broken or "the rank has left the job"
            raise self.refusal()
        distinct = {id(operand): operand for operand in operands}  # an output is often its input
        memory = {key: _bytes_of(operand) for key, operand in distinct.items()}
        views = [memory[id(operand)] for operand in operands]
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
                    data = _buffer(nbytes if sent else 0)
                    works.append(self.begin(not sent, data, rank, tag))
        for work in works:
            self.network.lanes.submit(self, functools.partial(_await_quietly, work))
        for key in self.streams:
            self.watch.post.counts.pop(key, None)
        for tag in self.network.to_self.keys() & self.streams:
            self.network.to_self.pop(tag).put(_buffer(0))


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
        self._open: deque[list[tuple[int, Any]]] = deque()  # for each round under way, the peers and their Works
        self._awaited: tuple[int, ...] = ()
        self._over = threading.Event()

        # Headers go under `_tag`, and data under the next two.
        context, me, phase = channel.route.context, channel.route.index, plan.phases[0]
        if plan.kind == "collective":
            self.stream: Hashable = context
            self._tag = _tag_of(context)
        else:
            ends = (me, phase.sends[0][0][0]) if plan.kind == "send" else (phase.receives[0][0], me)
            self.stream = (context, *ends, number)
            self._tag = _tag_of((context, number))
        # Gloo does not say whether a peer is absent or its data slow. The counts of calls on the board do.
        counts = channel.watch.post.counts
        self._count = counts[plan.kind, self.stream] = counts.get((plan.kind, self.stream), 0) + 1
        channel.streams.update(((plan.kind, self.stream), self._tag, self._tag + 1))

    # On a lane

    def carry_out(self) -> None:
        try:
            if not self._run():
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

    def _run(self) -> bool:
        """False if the members disagree."""
        plan, phase = self.plan, self.plan.phases[0]
        if self.error is not None:
            raise _Abandoned
        if plan.kind != "collective" or plan.unsized:
            return self._run_announced(phase)
        # A barrier has no data to wait for, and so waits for the headers.
        if (self.channel.check or not plan.operands) and not self._compare(phase)[0]:
            return False
        stages, scratch = plan.stages = plan.stages or stages_of(plan, self.channel.hosts)
        self._views += [_buffer(scratch) for _ in SCRATCH if scratch]
        for stage in stages:
            finish = finished
            for index, each in enumerate(stage):  # a tag has at most one open transfer for a peer, as `sweep` assumes
                following = (self._begin_copy if each.op is None else self._begin_reduction)(each, 1 + index % 2)
                finish()
                finish = following
            finish()
        return True

    def _run_announced(self, phase: Phase) -> bool:
        """For a message or bytes of any length, whose header gives their size. A message that does not fit is read."""
        agreed, senders, sizes = self._compare(phase)
        if agreed or self.plan.kind != "collective":
            landings = list(map(_buffer, sizes))
            self._transfer(self._outgoing(phase), list(zip(senders, landings, strict=True)), self._tag + 1)
            if self.plan.unsized:
                self.received = [landing.numpy().tobytes() for landing in landings]
            elif agreed and landings:
                self._unpack(landings[0], phase.receives[0][1])
        return agreed

    def _begin_copy(self, each: Round, tag: int) -> Finish:
        outgoing = self._outgoing(each)
        incoming = [(member, self._landing(spans, outgoing)) for member, spans in each.receives]
        own = self._slices(each.source)
        if len(own) > 1 or any(_overlap(data, landing) for data in own for _, landing in incoming):
            own = [torch.cat(own)]
        self._post(outgoing, incoming, self._tag + tag)

        def finish() -> None:
            self._await()
            for data in own:
                self._unpack(data, each.target)
            for (_, data), (_, spans) in zip(incoming, each.receives, strict=True):
                self._unpack(data, spans)

        return finish

    def _begin_reduction(self, each: Round, tag: int) -> Finish:
        incoming = [(member, _buffer(size_of(spans))) for member, spans in each.receives]
        self._post(self._outgoing(each), incoming, self._tag + tag)
        me = self.channel.route.index

        def finish() -> None:
            self._await()
            parts: dict[Any, list[Tensor]] = {me: _typed(self._slices(each.source), each.source)}
            for (member, data), (_, spans) in zip(incoming, each.receives, strict=True):
                parts[member] = _typed(_split(data, spans), spans)
            order, outs = sorted(parts), _typed(self._slices(each.target), each.target)
            for out, *column in zip(outs, *(parts[member] for member in order), strict=True):
                spare = column[order[0] == me] if len(column) > 1 else None
                arithmetic.reduce_into(out, column, each.op or "", each.scale, spare)

        return finish

    def _compare(self, phase: Phase) -> tuple[bool, list[Any], list[int]]:
        """Trades headers. Gives whether they agree, and who sends how many bytes."""
        plan, outgoing = self.plan, []
        for members, spans in phase.sends:
            data = pickle.dumps((plan.digest, plan.balance, size_of(spans), self._line[-200:], plan.description))
            outgoing += [(member, _bytes_of(data)) for member in members]
        incoming = [(member, _buffer(_HEADER_BYTES).zero_()) for member, _ in phase.receives]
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
        started, senders = time.perf_counter(), [member for member, _ in incoming]
        if senders == [None]:
            try:
                work = self._network.gloo.recv_anysource([incoming[0][1]], tag)
                work.wait(NEVER)
            except RuntimeError as error:
                raise _Hangup(self.channel.watch.rank) from error
            senders, incoming = [self._ranks.index(self._network.ranks[work.source_rank()])], []
        self._post(outgoing, incoming, tag)
        self._await()
        if tag == self._tag and self.plan.kind != "send":  # the round of headers ends when the last peer arrives
            self._network.waited += time.perf_counter() - started
        return senders

    def _post(self, outgoing: list[tuple[int, Tensor]], incoming: list[tuple[Any, Tensor]], tag: int) -> None:
        works, me = [], self.channel.route.index
        for sending, transfers in ((False, incoming), (True, outgoing)):
            for member, data in transfers:
                if member == me and sending:
                    self._network.to_self[tag].put(data)
                elif member == me:
                    sent = self._network.to_self[tag].get()
                    data[: len(sent)] = sent
                elif data.numel():
                    works.append((self._ranks[member], self._begin(sending, data, self._ranks[member], tag)))
        self._open.append(works)

    def _await(self) -> None:
        """Waits for the oldest transfers posted, and in a failed call for all: Gloo still needs their buffers."""
        for rank, work in self._open.popleft():
            self._awaited = (rank,)
            try:
                if work is not None:
                    work.wait(NEVER)
            except RuntimeError as error:
                raise _Hangup(rank) from error
            self._steps += 1
        if self.error is not None:
            while self._open:
                self._await()
            raise _Abandoned

    def _begin(self, sending: bool, data: Tensor, rank: int, tag: int) -> Any:
        """None once the call has failed, since its operands are no longer its own."""
        with self.channel.posting:
            try:
                return None if self.error is not None else self.channel.begin(sending, data, rank, tag)
            except RuntimeError as error:
                raise _Hangup(rank) from error

    def _slices(self, spans: Spans) -> list[Tensor]:
        slices = []
        for operand, start, length, dtype in spans:
            view, first, size = self._views[operand], start * dtype.itemsize, length * dtype.itemsize
            slices.append(view if size == view.numel() else view[first : first + size])
        return slices

    def _outgoing(self, each: Phase | Round) -> list[tuple[int, Tensor]]:
        outgoing = []
        for members, spans in each.sends:
            slices = self._slices(spans) or [_buffer(0)]
            data = slices[0] if len(slices) == 1 else torch.cat(slices)
            outgoing += [(member, data) for member in members]
        return outgoing

    def _landing(self, spans: Spans, outgoing: list[tuple[int, Tensor]]) -> Tensor:
        """The output itself where that is safe, or else a buffer."""
        if len(spans) == 1:
            [view] = self._slices(spans)
            if not any(_overlap(view, data) for _, data in outgoing):
                return view
        return _buffer(size_of(spans))

    def _unpack(self, data: Tensor, spans: Spans) -> None:
        for view, part in zip(self._slices(spans), _split(data, spans), strict=True):
            if view.data_ptr() != part.data_ptr():
                view.copy_(part)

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


@cached
def _tag_of(stream: Hashable) -> int:
    return fingerprint(stream) % (2**29 - 1) * 4


def _await_quietly(work: Any) -> None:
    with contextlib.suppress(RuntimeError):  # the next call finds a lost peer
        work.wait(NEVER)


def _bytes_of(operand: Tensor | bytes) -> Tensor:
    """The operand's memory as a tensor of bytes, which any thread may write whatever its grad mode."""
    with torch.inference_mode(False):
        view = _buffer(0)
        if isinstance(operand, bytes):
            return torch.frombuffer(bytearray(operand), dtype=torch.uint8) if operand else view
        if not operand.is_cpu or not operand.is_contiguous():
            raise ValueError("Gloo carries contiguous CPU tensors only.")
        if not operand.numel():
            return view
        start = operand.storage_offset() * operand.itemsize
        return view.set_(operand.untyped_storage(), start, (operand.nbytes,))  # type: ignore[call-overload]


def _buffer(nbytes: int) -> Tensor:
    return torch.empty(nbytes, dtype=torch.uint8, device="cpu")


def _typed(parts: Sequence[Tensor], spans: Spans) -> list[Tensor]:
    return [arithmetic.viewed(data, span.dtype) for data, span in zip(parts, spans, strict=True)]


def _split(data: Tensor, spans: Spans) -> Sequence[Tensor]:
    return data.split([size_of([span]) for span in spans]) if len(spans) > 1 else [data] * len(spans)


def _overlap(a: Tensor, b: Tensor) -> bool:
    return -b.numel() < b.data_ptr() - a.data_ptr() < a.numel()
