"""Runs plans on the C core, between the ranks of one host."""

import contextlib
import os
import struct
import threading
import time
import types
from collections.abc import Callable, Mapping

from torch import Tensor

from shardwise.errors import CollectiveError
from shardwise.transport import _shm
from shardwise.transport.calls import LIBRARY_PATHS
from shardwise.transport.channel import Arrival, Channel, Link, Pending, Standing
from shardwise.transport.plans import Plan, Route
from shardwise.transport.shm.encoding import context_of, decode_ranks, encode
from shardwise.transport.shm.segment import Segment
from shardwise.transport.watch import THREAD_PREFIX, TICK, Watch

_UNDER_WAY, _DONE, _DISAGREED, _CANCELLED, _OUT_OF_MEMORY, _UNREADABLE = range(6)
_LINE = struct.Struct("i116s")
_FIRST_WAIT = 0.01  # seconds for which a call waits before it is given what a long wait needs
_MOST_KNOWN = 64
_SPIN_SECONDS = 5e-3


def _shape(ranks: int) -> tuple[int, int, int]:
    """The ranks, how many slots each has, and the payload of one. A call takes up to four slots for each peer."""
    slots = max(32, 1 << (8 * ranks - 1).bit_length())
    return ranks, slots, max(16 << 10, (4 << 20) // slots)


def core_bytes(ranks: int) -> int:
    return _shm.size(*_shape(ranks))


class Endpoint(Link):
    """This rank's end of its host's segment, which all its groups share."""

    def __init__(self, segment: Segment, rank: int, cores: int) -> None:
        self.segment = segment
        self.ranks = ranks = list(segment.places)
        spin = _SPIN_SECONDS if len(ranks) <= cores else 0.0
        paths = tuple(map(os.fsencode, LIBRARY_PATHS))
        self.core = _shm.attach(self.segment.memory, ranks.index(rank), *_shape(len(ranks)), spin, paths)
        super().__init__(Watch(rank, self.segment))
        self._closed = False
        self._courier = threading.Thread(target=self._serve, name=f"{THREAD_PREFIX}-courier", daemon=True)
        self._courier.start()

    def allow_single_copy(self) -> None:
        """Call it once all the host's ranks have their endpoints."""
        if (choice := os.environ.get("SHARDWISE_SINGLE_COPY")) != "0":
            _shm.probe(self.core, choice == "1")

    def _serve(self) -> None:
        looked_at = time.monotonic()
        while not self._closed:
            _shm.serve(self.core, TICK)
            due = time.monotonic() - looked_at >= TICK
            self.tend(look=due)
            if due:
                looked_at = time.monotonic()

    def leave(self, fate: str) -> None:
        self.watch.leave(fate)
        self._closed = True
        _shm.close(self.core)
        if self._courier is not threading.current_thread():
            self._courier.join(5.0)
        self.tend(look=False)


class ShmChannel(Channel):
    transport = "shm"

    def __init__(self, endpoint: Endpoint, route: Route, timeout: float) -> None:
        super().__init__(endpoint, route, timeout)
        self.endpoint = endpoint
        self._core = endpoint.core
        self._known: dict[tuple, tuple[bytes, bytes, Plan]] = {}
        self._peers = [endpoint.segment.places[rank] for rank in route.ranks]
        self.repeating = endpoint.core, self._known, endpoint.logs, _FIRST_WAIT  # the core reads these by place

    def start(self, plan: Plan, operands: tuple, tag: int = 0) -> Pending | None:
        pending = self._post(plan, operands, tag, 0.0)
        if pending is not None and not pending.poll():
            self.endpoint.background[pending] = None
        return pending

    def run(self, plan: Plan, operands: tuple, tag: int = 0) -> Pending | None:
        return self._post(plan, operands, tag, _FIRST_WAIT)

    def _post(self, plan: Plan, operands: tuple, tag: int, seconds: float) -> Pending | None:
        """With `seconds` for the core's own wait, it waits for the end of the call."""
        if self.broken:
            raise self.refusal()
        if not plan.words:
            plan.words = encode(plan, self.route, self._peers)
        collective = plan.kind == "collective"
        if collective:
            tag = self.calls = self.calls + 1
        operation = None
        try:
            operation = _shm.start(self._core, plan.words, plan.description, tag, operands, seconds)
            pending = None if operation is None else ShmPending(self, plan, tag, operation)
            return pending.finish() if pending and seconds else pending
        except BaseException as error:
            if operation is None and isinstance(error, TypeError | ValueError):  # the core refused, and sent nothing
                self.calls -= collective
            elif operation is None or _shm.cancel(operation):  # a signal's handler raised in the middle of the call
                self.give_up(type(error).__name__)
            raise

    @property
    def repeat(self) -> Callable[[object, object, object], bool | None]:
        """Callers keep this, and so reach the core without a Python frame."""
        return types.MethodType(_shm.repeat, self)

    def finish_repeat(self, plan: Plan, number: int, operation: "_shm.Operation") -> bool:
        return not ShmPending(self, plan, number, operation).finish().guessed_wrong

    def remember(self, key: object, x: Tensor, out: Tensor, plan: Plan) -> None:
        if len(self._known) >= _MOST_KNOWN:
            self._known.clear()
        if plan.operands == 2 and not x.is_complex() and plan.call.tensors == ((x.dtype, x.shape),):
            with contextlib.suppress(TypeError):  # an argument is a list
                self._known[key, x.dtype, x.shape, out.shape, x is out] = plan.words, plan.description, plan

    def forget_calls(self) -> None:
        self._known.clear()

    def sweep(self, leftovers: Mapping[int, object]) -> None:
        for collective in (True, False):
            _shm.discard(self._core, context_of(self.route, collective))

    def waited(self) -> float:
        return _shm.waited(self._core)


class ShmPending(Pending):
    def __init__(self, channel: ShmChannel, plan: Plan, number: int, operation: "_shm.Operation") -> None:
        super().__init__(channel, plan, number)
        self._endpoint = channel.endpoint
        self._operation = operation

    def poll(self) -> bool:
        return self._apply_status(_shm.status(self._operation))

    def advance(self, seconds: float) -> bool:
        return self._apply_status(_shm.wait(self._operation, seconds, self._stalled > 0))

    def when_ended(self, callback: Callable[[], None]) -> None:
        super().when_ended(callback)
        self._apply_status(_shm.status(self._operation, True))

    def _apply_status(self, status: int) -> bool:
        if status == _UNDER_WAY or self.ended:
            return self.ended
        if status == _DONE:
            if self.plan.kind == "recv" or self.plan.unsized:
                arrivals = _shm.arrivals(self._operation)
                self.received = [data for *_, data in arrivals if data is not None]
                if self.plan.kind == "recv":
                    self.source = self.channel.route.ranks.index(self._endpoint.ranks[arrivals[0][0]])
            self.end(None)
        elif status == _DISAGREED:
            self.end_in_disagreement()
        elif status == _OUT_OF_MEMORY:
            self.end(MemoryError(f"There is no memory for what {self.plan.call} receives."))
        elif status == _UNREADABLE:
            advice = "Set SHARDWISE_SINGLE_COPY=0 to pass all data through shared memory."
            self.fail(CollectiveError(f"the kernel refused to read a peer's tensor for {self.plan.call}.\n{advice}"))
        else:
            rank = self.channel.watch.rank
            self.end(CollectiveError(f"rank {rank} has left the job, so it cannot make the call {self.plan.call}."))
        return True

    def standing(self) -> Standing:
        absent_bits, behind_bits, progress, starved, line = _shm.waits(self._operation)
        absent, behind = ([self._endpoint.ranks[i] for i in decode_ranks(bits)] for bits in (absent_bits, behind_bits))
        if self._from_anyone() and not progress:
            absent = [self.channel.route.ranks[member] for member in self.channel.route.others]
        if starved:  # what this rank could not send yet may be what the absent are waiting for
            absent, behind = [], sorted({*absent, *behind})
        return Standing(tuple(absent), tuple(behind), progress, _line_text(line))

    def arrivals(self) -> Mapping[int, Arrival]:
        return {
            self._endpoint.ranks[peer]: Arrival(differs, _line_text(about), about[_LINE.size :])
            for peer, differs, about, _ in _shm.arrivals(self._operation)
            if about is not None
        }

    def fate_of(self, rank: int) -> str | None:
        segment = self._endpoint.segment
        if not _shm.gone(self._endpoint.core, segment.places[rank], segment.is_dead(rank)):
            return None
        return segment.read(rank).fate or "was killed, crashed or exited abruptly"

    def is_unnoticed(self) -> bool:
        return self.plan.kind != "collective" and not self.standing().progress

    def cancel(self) -> None:
        _shm.cancel(self._operation)


def _line_text(about: bytes) -> str:
    number, name = _LINE.unpack_from(about)
    file = name.rstrip(b"\0").decode(errors="replace")
    return f"{file}:{number}"
