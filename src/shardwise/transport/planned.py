"""The Group for CPU tensors: it looks up a call's plan and hands it to a channel."""

import operator
import time
from collections.abc import Callable, Hashable, Sequence

import torch
from torch import Tensor

from shardwise.transport import plans
from shardwise.transport.arithmetic import widened
from shardwise.transport.channel import Channel, Pending
from shardwise.transport.group import Counts, Event, Fabric, Finish, Group
from shardwise.transport.plans import Plan, specs
from shardwise.transport.threads import OneThreadAtATime

_ENVELOPE, _BODY = 0, 1  # the tags of a message's two parts
_dtype_of = operator.attrgetter("dtype")
_WITHOUT_KERNELS = frozenset(
    dtype
    for dtype in vars(torch).values()
    if isinstance(dtype, torch.dtype) and widened(dtype) != dtype and dtype not in (torch.float16, torch.bfloat16)
)


class PlannedGroup(Group):
    def __init__(self, fabric: Fabric, channel: Channel) -> None:
        super().__init__(fabric, channel.route.ranks)
        self._logs = fabric.logs if self.size > 1 else []
        self.use(channel)

    def use(self, channel: Channel) -> None:
        """Makes all further calls on `channel`."""
        self.channel = channel
        self._route = channel.route
        self._threads = OneThreadAtATime(channel)
        self._last: Plan | None = None
        self.repeat = channel.repeat  # type: ignore[method-assign]  # one Python frame fewer

    def remember(self, key: object, x: Tensor, out: Tensor) -> None:
        if self._last is not None and not self._threads.after_worker:
            self.channel.remember(key, x, out, self._last)

    def all_reduce(
        self, xs: Sequence[Tensor], outs: Sequence[Tensor], op: str = "sum", scale: float = 1.0, note: Hashable = None
    ) -> None:
        if _lacks_kernels(xs):
            return self.start_all_reduce(xs, outs, op, scale, note)()
        given = specs(xs)
        plan = plans.all_reduce(self._route, given, given if outs is xs else specs(outs), op, scale, note)
        self._run(plan, (*xs, *outs))
        return None

    def reduce_scatter(
        self,
        xs: Sequence[Tensor],
        outs: Sequence[Tensor],
        counts: Counts,
        op: str = "sum",
        scale: float = 1.0,
        note: Hashable = None,
    ) -> None:
        if _lacks_kernels(xs):
            return self.start_reduce_scatter(xs, outs, counts, op, scale, note)()
        plan = plans.reduce_scatter(self._route, specs(xs), specs(outs), tuple(map(tuple, counts)), op, scale, note)
        self._run(plan, (*xs, *outs))
        return None

    def all_gather(self, xs: Sequence[Tensor], outs: Sequence[Tensor], counts: Counts, note: Hashable = None) -> None:
        plan = plans.all_gather(self._route, specs(xs), specs(outs), tuple(map(tuple, counts)), note)
        self._run(plan, (*xs, *outs))

    def overlaps(self, device: torch.device) -> bool:
        return self.channel.transport == "gloo"  # shared memory would copy with the very core that computes

    def start_all_reduce(
        self, xs: Sequence[Tensor], outs: Sequence[Tensor], op: str = "sum", scale: float = 1.0, note: Hashable = None
    ) -> Finish:
        return self._start_reduction(plans.all_reduce, xs, outs, op, scale, note)

    def start_reduce_scatter(
        self,
        xs: Sequence[Tensor],
        outs: Sequence[Tensor],
        counts: Counts,
        op: str = "sum",
        scale: float = 1.0,
        note: Hashable = None,
    ) -> Finish:
        return self._start_reduction(plans.reduce_scatter, xs, outs, tuple(map(tuple, counts)), op, scale, note)

    def start_all_gather(
        self, xs: Sequence[Tensor], outs: Sequence[Tensor], counts: Counts, note: Hashable = None
    ) -> Finish:
        plan = plans.all_gather(self._route, specs(xs), specs(outs), tuple(map(tuple, counts)), note)
        return self._start(plan, (*xs, *outs))

    def start_all_to_all(
        self, x: Tensor, out: Tensor, send_counts: Sequence[int], recv_counts: Sequence[int], note: Hashable = None
    ) -> Finish:
        return self._start(*self._plan_all_to_all(x, out, tuple(send_counts), tuple(recv_counts), note))

    def start_broadcast(self, xs: Sequence[Tensor], src: int, note: Hashable = None) -> Finish:
        return self._start(plans.broadcast(self._route, specs(xs), src, note), tuple(xs))

    def start_barrier(self, note: Hashable = None) -> Finish:
        return self._start(plans.barrier(self._route, note), ())

    def all_to_all(
        self, x: Tensor, out: Tensor, send_counts: Sequence[int], recv_counts: Sequence[int], note: Hashable = None
    ) -> None:
        self._run(*self._plan_all_to_all(x, out, tuple(send_counts), tuple(recv_counts), note))

    def try_all_gather(self, x: Tensor, out: Tensor | None, note: Hashable = None) -> bool:
        return self._guess("all_gather", x, out, note)

    def try_all_to_all(self, x: Tensor, out: Tensor | None, note: Hashable = None) -> bool:
        return self._guess("all_to_all", x, out, note)

    def broadcast(self, xs: Sequence[Tensor], src: int, note: Hashable = None) -> None:
        self._run(plans.broadcast(self._route, specs(xs), src, note), tuple(xs))

    def barrier(self, note: Hashable = None) -> None:
        self._run(plans.barrier(self._route, note), ())

    def exchange(self, data: bytes, name: str, note: Hashable = None) -> list[bytes]:
        data = bytes(data)
        ended = self._run(plans.exchange(self._route, len(data), name, note), (data,))
        assert ended is not None
        return [*ended.received[: self.index], data, *ended.received[self.index :]]

    def send(self, header: bytes, xs: Sequence[Tensor], dst: int) -> None:
        log = self._timer()
        body = plans.message(self._route, "send", specs(xs), dst, tuple([x.nbytes for x in xs]))
        self.channel.run(plans.envelope(self._route, "send", len(header), dst), (bytes(header),), _ENVELOPE)
        self._complete(lambda: self.channel.run(body, tuple(xs), _BODY))
        log("send", body.nbytes)

    def recv(self, src: int, allocate: Callable[[bytes], Sequence[Tensor]]) -> None:
        log = self._timer()
        envelope = self.channel.run(plans.envelope(self._route, "recv", 0, src), (), _ENVELOPE)

        def receive_body() -> None:
            assert envelope is not None
            xs = allocate(envelope.received[0])
            body = plans.message(self._route, "recv", specs(xs), src, tuple([x.nbytes for x in xs]))
            self.channel.run(body, tuple(xs), _BODY)
            log("recv", body.nbytes)

        self._complete(receive_body)

    def _complete(self, second_part: Callable[[], object]) -> None:
        try:
            second_part()
        except BaseException as error:  # the next message's envelope would be paired with this one's body
            self.channel.give_up(f"{type(error).__name__} in the middle of a message")
            raise

    def _plan_all_to_all(
        self, x: Tensor, out: Tensor, sent: tuple[int, ...], due: tuple[int, ...], note: Hashable
    ) -> tuple[Plan, tuple]:
        plan = plans.all_to_all(self._route, (x.dtype, x.shape), (out.dtype, out.shape), sent, due, note)
        if sent != due and x.data_ptr() == out.data_ptr():  # a share would be overwritten before it is sent
            x = x.detach().clone()
        return plan, (x, out)

    def _start_reduction(
        self, planner: Callable[..., Plan], xs: Sequence[Tensor], outs: Sequence[Tensor], *rest: Hashable
    ) -> Finish:
        if not _lacks_kernels(xs):
            return self._start(planner(self._route, specs(xs), specs(outs), *rest), (*xs, *outs))
        *options, note = rest
        wide_outs = [torch.empty_like(out, dtype=widened(out.dtype)) for out in outs]
        wide_xs = [x.detach().to(widened(x.dtype)) for x in xs]
        wait = self._start_reduction(planner, wide_xs, wide_outs, *options, (note, *(str(x.dtype) for x in xs)))

        def finish() -> None:
            wait()
            with torch.inference_mode():  # the one mode that may write to any tensor
                for out, wide in zip(outs, wide_outs, strict=True):
                    out.data.copy_(wide)

        return finish

    def _start(self, plan: Plan, operands: tuple) -> Finish:
        self._last = None  # `remember` is for blocking calls
        pending = self._threads.run(self.channel.start, plan, operands)

        def finish() -> None:
            log = self._timer()
            if pending is not None:
                pending.finish()
            log(plan.call.name, plan.nbytes)

        return finish

    def _guess(self, name: str, x: Tensor, out: Tensor | None, note: Hashable) -> bool:
        if self.channel.transport != "shm":
            return False
        plan = plans.guess(self._route, name, (x.dtype, x.shape), None if out is None else (out.dtype, out.shape), note)
        ended = self._run(plan, (b"",) if out is None else (x, out))
        return ended is None or not ended.guessed_wrong

    def _run(self, plan: Plan, operands: tuple) -> Pending | None:
        self._last = plan
        if not self._logs:
            return self._threads.run(self.channel.run, plan, operands)
        log = self._timer()
        ended = self._threads.run(self.channel.run, plan, operands)
        if ended is None or not ended.guessed_wrong:
            log(plan.call.name, plan.nbytes)
        return ended

    def _timer(self) -> Callable[[str, int], None]:
        start, waited = time.perf_counter(), self.channel.waited()

        def log(op: str, nbytes: int) -> None:
            seconds = time.perf_counter() - start
            for events in self._logs:
                waiting = min(self.channel.waited() - waited, seconds)
                events.append(Event(op, nbytes, self.channel.transport, seconds, start, waiting))

        return log


def _lacks_kernels(xs: Sequence[Tensor]) -> bool:
    return not _WITHOUT_KERNELS.isdisjoint(map(_dtype_of, xs))
