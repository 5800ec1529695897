"""The Group on a machine with GPUs. CUDA tensors go to NCCL, or through the host if members share a GPU."""

import functools
import sys
import time
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from shardwise.transport import arithmetic, rendezvous
from shardwise.transport.calls import Call, describe
from shardwise.transport.group import Counts, Event, Finish, Group, finished
from shardwise.transport.nccl import Communicators, NcclCalls
from shardwise.transport.plans import fingerprint

_HOST = torch.device("cpu")


class Gpus:
    """Which GPU each rank has. Making this waits for nobody."""

    def __init__(self, store: dist.Store, rank: int, device: torch.device) -> None:
        self.device = device
        self._store, self._rank = store, rank
        # An index would not do: CUDA_VISIBLE_DEVICES may give each rank another GPU as its cuda:0.
        own = str(torch.cuda.get_device_properties(device).uuid) if device.type == "cuda" else None
        rendezvous.publish(store, "gpu", rank, own)
        self.are_distinct = functools.cache(self._are_distinct)

    def _are_distinct(self, ranks: tuple[int, ...]) -> bool:
        """Whether each of `ranks` has a GPU to itself among them, as NCCL demands."""
        gpus = rendezvous.collect(self._store, "gpu", ranks, self._rank).values()
        return None not in gpus and len(set(gpus)) == len(ranks)

    def note_detour(self) -> None:
        if self._store.add("detours", 1) == 1:
            print(
                "shardwise: ranks share a GPU or have none of their own, so their CUDA tensors travel through the "
                "host, which is slower than NCCL. Start one rank for each GPU to avoid that.",
                file=sys.stderr,
            )


class AnyDeviceGroup(Group):
    """`check` has the members compare each NCCL call on the CPU's group first."""

    def __init__(self, cpu: Group, gpus: Gpus, communicators: Communicators, check: bool) -> None:
        super().__init__(cpu.fabric, cpu.ranks)
        self._cpu, self._gpus, self._communicators, self._check = cpu, gpus, communicators, check
        self._note_detour = functools.cache(gpus.note_detour)

    def all_reduce(
        self, xs: Sequence[Tensor], outs: Sequence[Tensor], op: str = "sum", scale: float = 1.0, note: Hashable = None
    ) -> None:
        if _on_host(xs):
            return self._cpu.all_reduce(xs, outs, op, scale, note)
        return self.start_all_reduce(xs, outs, op, scale, note)()

    def reduce_scatter(
        self,
        xs: Sequence[Tensor],
        outs: Sequence[Tensor],
        counts: Counts,
        op: str = "sum",
        scale: float = 1.0,
        note: Hashable = None,
    ) -> None:
        if _on_host(xs):
            return self._cpu.reduce_scatter(xs, outs, counts, op, scale, note)
        return self.start_reduce_scatter(xs, outs, counts, op, scale, note)()

    def all_gather(self, xs: Sequence[Tensor], outs: Sequence[Tensor], counts: Counts, note: Hashable = None) -> None:
        if _on_host(xs):
            return self._cpu.all_gather(xs, outs, counts, note)
        return self.start_all_gather(xs, outs, counts, note)()

    def all_to_all(
        self, x: Tensor, out: Tensor, send_counts: Sequence[int], recv_counts: Sequence[int], note: Hashable = None
    ) -> None:
        if x.is_cpu:
            return self._cpu.all_to_all(x, out, send_counts, recv_counts, note)
        return self.start_all_to_all(x, out, send_counts, recv_counts, note)()

    def broadcast(self, xs: Sequence[Tensor], src: int, note: Hashable = None) -> None:
        if _on_host(xs):
            return self._cpu.broadcast(xs, src, note)
        return self.start_broadcast(xs, src, note)()

    def barrier(self, note: Hashable = None) -> None:
        self._cpu.barrier(note)

    def exchange(self, data: bytes, name: str, note: Hashable = None) -> list[bytes]:
        return self._cpu.exchange(data, name, note)

    def overlaps(self, device: torch.device) -> bool:
        return self._gpus.are_distinct(self.ranks) if device.type == "cuda" else self._cpu.overlaps(device)

    def start_all_reduce(
        self, xs: Sequence[Tensor], outs: Sequence[Tensor], op: str = "sum", scale: float = 1.0, note: Hashable = None
    ) -> Finish:
        call = describe("all_reduce", xs, op=op, scale=scale, note=note)
        return self._start(call, xs, outs, lambda on, xs, outs, *note: on.start_all_reduce(xs, outs, op, scale, *note))

    def start_reduce_scatter(
        self,
        xs: Sequence[Tensor],
        outs: Sequence[Tensor],
        counts: Counts,
        op: str = "sum",
        scale: float = 1.0,
        note: Hashable = None,
    ) -> Finish:
        call = describe("reduce_scatter", xs, op=op, scale=scale, counts=counts, note=note)
        return self._start(
            call, xs, outs, lambda on, xs, outs, *note: on.start_reduce_scatter(xs, outs, counts, op, scale, *note)
        )

    def start_all_gather(
        self, xs: Sequence[Tensor], outs: Sequence[Tensor], counts: Counts, note: Hashable = None
    ) -> Finish:
        call = describe("all_gather", xs, counts=counts, note=note)
        return self._start(call, xs, outs, lambda on, xs, outs, *note: on.start_all_gather(xs, outs, counts, *note))

    def start_all_to_all(
        self, x: Tensor, out: Tensor, send_counts: Sequence[int], recv_counts: Sequence[int], note: Hashable = None
    ) -> Finish:
        def begin(on: Any, xs: Sequence[Tensor], outs: Sequence[Tensor], *note: Hashable) -> Finish:
            return on.start_all_to_all(xs[0], outs[0], send_counts, recv_counts, *note)

        return self._start(describe("all_to_all", [x], note=note), [x], [out], begin)

    def start_broadcast(self, xs: Sequence[Tensor], src: int, note: Hashable = None) -> Finish:
        call = describe("broadcast", xs, root=src, note=note)
        return self._start(call, xs, xs, lambda on, xs, outs, *note: on.start_broadcast(xs, src, *note))

    def start_barrier(self, note: Hashable = None) -> Finish:
        return self._cpu.start_barrier(note)

    def _start(self, call: Call, xs: Sequence[Tensor], outs: Sequence[Tensor], begin: Callable[..., Finish]) -> Finish:
        """`begin` starts the call on the CPU's group or on NcclCalls, with the operands in the memory that it takes."""
        if _on_host(xs):
            return begin(self._cpu, xs, outs, call.note)
        if self.size == 1:
            for x, out in zip(xs, outs, strict=True):
                _write(out, x if call.scale == 1 else arithmetic.reduce([_flat(x)], "sum", call.scale))
            return finished
        started, direct = time.perf_counter(), self._uses_nccl(self.ranks)
        device = self._gpus.device if direct else _HOST
        inputs = [x.detach().to(device) if x.device != device else x for x in xs]
        outputs = [moved if out is x else _landing(out, device) for x, moved, out in zip(xs, inputs, outs, strict=True)]
        if direct:
            self._compare(call)
            nccl = NcclCalls(self._communicator(self.ranks), self.index, self.size)
            wait = begin(nccl, list(map(_flat, inputs)), list(map(_flat, outputs)))
        else:
            wait = begin(self._cpu, inputs, outputs, call.note)
        queueing, nbytes = time.perf_counter() - started, sum(x.nbytes for x in xs)

        def finish() -> None:
            wait()
            for out, output in zip(outs, outputs, strict=True):
                _write(out, output)
            if direct:
                self._log(call.name, nbytes, started, queueing)

        return finish

    def send(self, header: bytes, xs: Sequence[Tensor], dst: int) -> None:
        """Over NCCL, a send may wait for the receiver."""
        pair = self.fabric.rank, self.ranks[dst]
        by_host, by_nccl = self._routes(xs, pair)
        self._cpu.send(header, [x.detach().cpu() for x in by_host], dst)
        self._pass_on("send", [x.detach().to(self._gpus.device) for x in by_nccl], pair)

    def recv(self, src: int, allocate: Callable[[bytes], Sequence[Tensor]]) -> None:
        pair = self.ranks[src], self.fabric.rank
        by_host: dict[Tensor, Tensor] = {}
        by_nccl: dict[Tensor, Tensor] = {}

        def allocate_on_host(header: bytes) -> Sequence[Tensor]:
            routes = self._routes(allocate(header), pair)
            for landings, xs, device in zip((by_host, by_nccl), routes, (_HOST, self._gpus.device), strict=True):
                landings.update((x, _landing(x, device)) for x in xs)
            return list(by_host.values())

        self._cpu.recv(src, allocate_on_host)
        self._pass_on("recv", list(by_nccl.values()), pair)
        for x, landing in (by_host | by_nccl).items():
            _write(x, landing)

    def _routes(self, xs: Sequence[Tensor], pair: tuple[int, int]) -> tuple[list[Tensor], list[Tensor]]:
        """The tensors of a message that go through the host, and those that go over NCCL."""
        if _on_host(xs) or pair[0] == pair[1] or not self._uses_nccl(pair):
            return list(xs), []
        return [x for x in xs if x.is_cpu], [x for x in xs if not x.is_cpu and x.numel()]

    def _pass_on(self, name: str, xs: Sequence[Tensor], pair: tuple[int, int]) -> None:
        """Each ordered pair has a communicator of its own, so that no third member is needed to make it."""
        if xs:
            started, nccl = time.perf_counter(), self._communicator(pair)
            for data in (_flat(x).view(torch.uint8) for x in xs):
                (nccl.send([data], 1, 0) if name == "send" else nccl.recv([data], 0, 0)).wait()
            self._log(name, sum(x.nbytes for x in xs), started, time.perf_counter() - started)

    def _uses_nccl(self, ranks: tuple[int, ...]) -> bool:
        distinct = self._gpus.are_distinct(ranks)
        if not distinct:
            self._note_detour()
        return distinct

    def _communicator(self, ranks: tuple[int, ...]) -> Any:
        return self._communicators.get(self.ranks, self.fabric.recovery.epoch(self.ranks), ranks)

    def _compare(self, call: Call) -> None:
        """NCCL would hang on calls that differ, or mix up their data. The hosts meet here, and the GPUs run on."""
        if self._check:
            lengths = [len(events) for events in self.fabric.logs]
            shown = call._replace(tensors=()) if call.name in ("all_gather", "all_to_all") else call
            self._cpu.barrier(f"CUDA {shown} [{fingerprint(call.key()):016x}]")
            for events, length in zip(self.fabric.logs, lengths, strict=True):
                del events[length:]  # the comparison is part of the call, and no call of its own

    def _log(self, name: str, nbytes: int, started: float, queueing: float) -> None:
        for events in self.fabric.logs:
            events.append(Event(name, nbytes, "nccl", queueing, started))


def _on_host(xs: Sequence[Tensor]) -> bool:
    return all(x.is_cpu for x in xs)


def _landing(out: Tensor, device: torch.device) -> Tensor:
    return out if out.device == device else torch.empty(out.shape, dtype=out.dtype, device=device)


def _flat(tensor: Tensor) -> Tensor:
    return tensor.data.as_strided((tensor.numel(),), (1,))


def _write(out: Tensor, result: Tensor) -> None:
    if out is not result:
        with torch.inference_mode():  # the one mode that may write to any tensor
            _flat(out).copy_(_flat(result))
