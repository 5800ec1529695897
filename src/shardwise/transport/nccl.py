"""The Group on a machine with GPUs: CUDA tensors go to NCCL, and all else to the CPU's group.

Only NCCL's plainest calls are used, all_reduce, all_to_all, broadcast, send and recv, so Gloo can stand in for it in
the tests. It has never run on a GPU.
"""

import functools
import time
from collections.abc import Callable, Hashable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from shardwise.transport import arithmetic
from shardwise.transport.calls import Call, describe
from shardwise.transport.group import Counts, Event, Group
from shardwise.transport.plans import fingerprint

Maker = Callable[[tuple[int, ...]], Any]
"""Makes NCCL's group of some members, who all call it, and nobody else."""


def nccl_maker(store: dist.Store, name: str, ranks: tuple[int, ...], rank: int, timeout: float) -> Maker:
    def make(members: tuple[int, ...]) -> Any:
        prefixed = dist.PrefixStore(f"nccl/{name}/{ranks}/{members}", store)
        index = members.index(ranks.index(rank))
        return dist.ProcessGroupNCCL(prefixed, index, len(members), timedelta(seconds=timeout))  # type: ignore[arg-type]

    return make


def _is_cuda(tensor: Tensor) -> bool:
    return tensor.is_cuda


class AnyDeviceGroup(Group):
    """`check` has the members compare each NCCL call on the CPU's group first."""

    def __init__(self, cpu: Group, maker: Maker, check: bool, on_device: Callable[[Tensor], bool] = _is_cuda) -> None:
        super().__init__(cpu.fabric, cpu.ranks)
        self._cpu, self._check, self._on_device = cpu, check, on_device
        self._everyone = tuple(range(self.size))
        self.use(maker)

    def use(self, maker: Maker) -> None:
        """Makes all further calls on new groups of NCCL."""
        self._nccl = functools.cache(maker)

    def all_reduce(
        self, xs: Sequence[Tensor], outs: Sequence[Tensor], op: str = "sum", scale: float = 1.0, note: Hashable = None
    ) -> None:
        if not self._any_on_device(xs):
            return self._cpu.all_reduce(xs, outs, op, scale, note)
        done = self._begin(describe("all_reduce", xs, op=op, scale=scale, note=note), xs)
        for dtype in dict.fromkeys(x.dtype for x in xs):
            pairs = [(x, out) for x, out in zip(xs, outs, strict=True) if x.dtype == dtype]
            flat = self._joined([x for x, _ in pairs], xs)
            if op in ("sum", "avg") and dtype.is_floating_point and self.size > 1:
                total = flat.to(arithmetic.widened(dtype))
                self._nccl(self._everyone).allreduce([total]).wait()
                total *= scale / self.size if op == "avg" else scale
            else:  # NCCL lacks the op or the dtype, or drops NaN
                parts = self._deal([[flat]] * self.size, [[(dtype, len(flat))]] * self.size, flat.device)()
                total = arithmetic.reduce([part for [part] in parts], op, scale)
            for (_, out), result in zip(pairs, total.split([x.numel() for x, _ in pairs]), strict=True):
                _write(out, result)
        return done()

    def reduce_scatter(
        self,
        xs: Sequence[Tensor],
        outs: Sequence[Tensor],
        counts: Counts,
        op: str = "sum",
        scale: float = 1.0,
        note: Hashable = None,
    ) -> None:
        if not self._any_on_device(xs):
            return self._cpu.reduce_scatter(xs, outs, counts, op, scale, note)
        done = self._begin(describe("reduce_scatter", xs, op=op, scale=scale, counts=counts, note=note), xs)
        shares = zip(*(_flat(x).split(list(row)) for x, row in zip(xs, counts, strict=True)), strict=True)
        due = [(x.dtype, row[self.index]) for x, row in zip(xs, counts, strict=True)]
        arrived = self._deal(list(shares), [due] * self.size, self._device(xs))()
        for out, parts in zip(outs, zip(*arrived, strict=True), strict=True):
            _write(out, arithmetic.reduce(parts, op, scale))
        return done()

    def all_gather(self, xs: Sequence[Tensor], outs: Sequence[Tensor], counts: Counts, note: Hashable = None) -> None:
        self.start_all_gather(xs, outs, counts, note)()

    def overlaps(self, device: torch.device) -> bool:
        return device.type == "cuda" or self._cpu.overlaps(device)

    def start_all_gather(
        self, xs: Sequence[Tensor], outs: Sequence[Tensor], counts: Counts, note: Hashable = None
    ) -> Callable[[], None]:
        if not self._any_on_device(xs):
            return self._cpu.start_all_gather(xs, outs, counts, note)
        done = self._begin(describe("all_gather", xs, counts=counts, note=note), xs)
        due = [[(x.dtype, row[member]) for x, row in zip(xs, counts, strict=True)] for member in self._everyone]
        arrivals = self._deal([xs] * self.size, due, self._device(xs))

        def finish() -> None:
            for out, parts in zip(outs, zip(*arrivals(), strict=True), strict=True):
                _write(out, torch.cat(parts))
            done()

        return finish

    def all_to_all(
        self, x: Tensor, out: Tensor, send_counts: Sequence[int], recv_counts: Sequence[int], note: Hashable = None
    ) -> None:
        if not self._on_device(x):
            return self._cpu.all_to_all(x, out, send_counts, recv_counts, note)
        done = self._begin(describe("all_to_all", [x], note=note), [x])
        shares = [[share] for share in _flat(x).split(list(send_counts))]
        arrived = self._deal(shares, [[(x.dtype, count)] for count in recv_counts], x.device)()
        _write(out, torch.cat([part for [part] in arrived]))
        return done()

    def broadcast(self, xs: Sequence[Tensor], src: int, note: Hashable = None) -> None:
        if not self._any_on_device(xs):
            return self._cpu.broadcast(xs, src, note)
        done = self._begin(describe("broadcast", xs, root=src, note=note), xs)
        data = self._joined([_bytes(x) for x in xs], xs)
        if self.size > 1 and len(data):
            self._nccl(self._everyone).broadcast(data, src).wait()
        for x, part in zip(xs, data.split([x.nbytes for x in xs]), strict=True):
            _write(_bytes(x), part)
        return done()

    def barrier(self, note: Hashable = None) -> None:
        self._cpu.barrier(note)

    def exchange(self, data: bytes, name: str, note: Hashable = None) -> list[bytes]:
        return self._cpu.exchange(data, name, note)

    def send(self, header: bytes, xs: Sequence[Tensor], dst: int) -> None:
        """Unlike the CPU's, a send of CUDA tensors to another rank may wait for the receiver."""
        if dst == self.index:
            return self._cpu.send(header, [x.cpu() for x in xs], dst)
        self._cpu.send(header, [x for x in xs if not self._on_device(x)], dst)
        return self._pass_on_device("send", xs, (self.index, dst))

    def recv(self, src: int, allocate: Callable[[bytes], Sequence[Tensor]]) -> None:
        xs: list[Tensor] = []
        landings: list[Tensor] = []

        def allocate_on_cpu(header: bytes) -> Sequence[Tensor]:
            xs.extend(allocate(header))
            landings.extend(x.cpu() for x in xs if src == self.index or not self._on_device(x))
            return landings

        self._cpu.recv(src, allocate_on_cpu)
        if src != self.index:
            return self._pass_on_device("recv", xs, (src, self.index))
        for x, landing in zip(xs, landings, strict=True):
            _write(x, landing)
        return None

    def _pass_on_device(self, name: str, xs: Sequence[Tensor], pair: tuple[int, int]) -> None:
        """Each ordered pair has an NCCL group of its own, so that no third member is needed to make it."""
        if tensors := [x for x in xs if self._on_device(x) and x.numel()]:
            done, nccl = self._timer(name, tensors), self._nccl(pair)
            for data in map(_bytes, tensors):
                (nccl.send([data], 1, 0) if name == "send" else nccl.recv([data], 0, 0)).wait()
            done()

    def _any_on_device(self, xs: Sequence[Tensor]) -> bool:
        return any(map(self._on_device, xs))

    def _device(self, xs: Sequence[Tensor]) -> torch.device:
        return next(x.device for x in xs if self._on_device(x))

    def _joined(self, tensors: Sequence[Tensor], xs: Sequence[Tensor]) -> Tensor:
        """A new flat tensor, on the device of the call on `xs`."""
        return torch.cat([_flat(tensor).to(self._device(xs)) for tensor in tensors])

    def _deal(
        self,
        shares: Sequence[Sequence[Tensor]],
        due: Sequence[Sequence[tuple[torch.dtype, int]]],
        device: torch.device,
    ) -> Callable[[], list[list[Tensor]]]:
        """Sends the tensors `shares[m]` to member m, and gives the function that waits for those that are `due`."""
        sent = torch.cat([_bytes(tensor).to(device) for share in shares for tensor in share])
        sizes = [[dtype.itemsize * count for dtype, count in each] for each in due]
        arrived, work = sent, None
        if self.size > 1:
            arrived = sent.new_empty(sum(map(sum, sizes)))
            sent_sizes = [sum(tensor.nbytes for tensor in share) for share in shares]
            work = self._nccl(self._everyone).alltoall_base(arrived, sent, list(map(sum, sizes)), sent_sizes)

        def wait() -> list[list[Tensor]]:
            if work is not None:
                work.wait()
            parts = iter(arrived.split([size for each in sizes for size in each]))
            return [[arithmetic.viewed(next(parts), dtype) for dtype, _ in each] for each in due]

        return wait

    def _begin(self, call: Call, xs: Sequence[Tensor]) -> Callable[[], None]:
        done = self._timer(call.name, xs)
        if self._check:
            lengths = [len(events) for events in self.fabric.logs]
            shown = call._replace(tensors=()) if call.name in ("all_gather", "all_to_all") else call
            self._cpu.barrier(f"CUDA {shown} [{fingerprint(call.key()):016x}]")
            for events, length in zip(self.fabric.logs, lengths, strict=True):
                del events[length:]  # the comparison is part of the call, and no call of its own
        return done

    def _timer(self, name: str, xs: Sequence[Tensor]) -> Callable[[], None]:
        """The time is that of queueing the work on the device."""
        start = time.perf_counter()

        def done() -> None:
            for events in self.fabric.logs if self.size > 1 else ():
                events.append(Event(name, sum(x.nbytes for x in xs), "nccl", time.perf_counter() - start, start))

        return done


def _flat(tensor: Tensor) -> Tensor:
    return tensor.data.as_strided((tensor.numel(),), (1,))


def _bytes(tensor: Tensor) -> Tensor:
    return _flat(tensor).view(torch.uint8)


def _write(out: Tensor, result: Tensor) -> None:
    with torch.inference_mode():  # the one mode that may write to any tensor
        _flat(out).copy_(_flat(result))
