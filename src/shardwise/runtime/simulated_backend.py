"""torch.distributed for simulated ranks, so that a test which calls it can run in one process."""

# PyTorch declares each method as several overloads, which one Python method serves.
# mypy: disable-error-code="override"

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from shardwise._torch.distributed import ProcessGroupBase, WorkBase
from shardwise.runtime.world import current
from shardwise.transport import BACKEND_NAME
from shardwise.transport.backend.operands import op_of, single

Tensors = Sequence[Tensor]


class SimulatedProcessGroup(ProcessGroupBase):
    """Every call ends before it returns, except `irecv`, which takes its message when it is waited for."""

    simulated = True

    def __init__(self, ranks: Sequence[int]) -> None:
        self._members = current().group(tuple(ranks))
        super().__init__(dist.HashStore(), self._members.index, len(ranks))

    def getBackendName(self) -> str:
        return BACKEND_NAME

    def new_group(self, ranks: Sequence[int], group_name: str = "", **_: Any) -> "SimulatedProcessGroup | None":
        if current().rank not in ranks:
            return None
        group = SimulatedProcessGroup(ranks)
        group.setGroupName(group_name)
        return group

    def allreduce(self, tensors: Tensors, opts: Any = None) -> dist.Work:
        results = [_dense(tensor) for tensor in tensors]
        self._members.all_reduce(results, results, op_of(opts))
        return _filled(tensors, results)

    allreduce_coalesced = allreduce

    def reduce(self, tensors: Tensors, opts: Any) -> dist.Work:
        return self.allreduce(tensors if opts.rootRank == self.rank() else [_dense(single(tensors))], opts)

    def broadcast(self, tensors: Tensors, opts: Any) -> dist.Work:
        results = [_dense(tensor) for tensor in tensors]
        self._members.broadcast(results, opts.rootRank)
        return _filled(tensors, results)

    def all_gather_single(self, output: Tensor, input: Tensor, opts: Any = None) -> dist.Work:
        result = _dense(output).view(-1)
        self._members.all_gather([_dense(input).view(-1)], [result], [[input.numel()] * self.size()])
        return _filled([output], [result])

    def allgather(self, outputs: Sequence[Tensors], inputs: Tensors, opts: Any = None) -> dist.Work:
        targets = single(outputs)
        counts, result = _counts(targets), _joined(targets)
        self._members.all_gather([_joined(inputs)], [result], [counts])
        return _filled(targets, result.split(counts))

    def reduce_scatter_single(self, output: Tensor, input: Tensor, opts: Any = None) -> dist.Work:
        return self.reduce_scatter([output], [input.reshape(self.size(), -1).unbind()], opts)

    def reduce_scatter(self, outputs: Tensors, inputs: Sequence[Tensors], opts: Any = None) -> dist.Work:
        result = _joined(outputs)
        self._members.reduce_scatter([_joined(single(inputs))], [result], [_counts(single(inputs))], op_of(opts))
        return _filled(outputs, [result])

    def alltoall(self, outputs: Tensors, inputs: Tensors, opts: Any = None) -> dist.Work:
        result = _joined(outputs)
        self._members.all_to_all(_joined(inputs), result, _counts(inputs), _counts(outputs))
        return _filled(outputs, result.split(_counts(outputs)))

    def all_to_all_single(
        self, output: Tensor, input: Tensor, output_sizes: list[int], input_sizes: list[int], opts: Any = None
    ) -> dist.Work:
        def parts(tensor: Tensor, sizes: list[int]) -> Tensors:
            return tensor.detach().split(sizes or [len(tensor) // self.size()] * self.size())

        return self.alltoall(parts(output, output_sizes), parts(input, input_sizes))

    def gather(self, outputs: Sequence[Tensors], inputs: Tensors, opts: Any) -> dist.Work:
        is_root = opts.rootRank == self.rank()
        return self.allgather(outputs if is_root else [[_dense(single(inputs)) for _ in range(self.size())]], inputs)

    def scatter(self, outputs: Tensors, inputs: Sequence[Tensors], opts: Any) -> dist.Work:
        parts = [
            _dense(part) for part in (single(inputs) if opts.rootRank == self.rank() else [*outputs] * self.size())
        ]
        self.broadcast(parts, opts)
        return _filled(outputs, [parts[self.rank()]])

    def barrier(self, opts: Any = None) -> dist.Work:
        self._members.barrier()
        return _Work()

    def send(self, tensors: Tensors, dstRank: int, tag: int) -> dist.Work:
        self._members.send(str(tag).encode(), [_dense(single(tensors))], dstRank)
        return _Work()

    def recv(self, tensors: Tensors, srcRank: int, tag: int) -> dist.Work:
        def allocate(header: bytes) -> Tensors:
            if header != str(tag).encode():
                raise ValueError(f"Simulated ranks take messages in order, and the next one's tag is not {tag}.")
            return results

        def receive() -> None:
            if earlier is not None:
                earlier.wait()
            self._members.recv(srcRank, allocate)
            _filled(tensors, results)

        results = [_dense(single(tensors))]
        latest = current().state.setdefault(SimulatedProcessGroup, {})
        earlier = latest.get((self._members, srcRank))
        work = latest[self._members, srcRank] = _Work(tensors, receive)
        return work


class _Work(WorkBase):
    def __init__(self, tensors: Tensors = (), finish: Any = None) -> None:
        super().__init__()
        self._tensors, self._finish = list(tensors), finish

    def wait(self, timeout: Any = None) -> bool:
        finish, self._finish = self._finish, None
        if finish is not None:
            finish()
        return True

    is_completed = wait

    def get_future(self) -> Any:
        self.wait()
        future: Any = torch.futures.Future()
        future.set_result(self._tensors)
        return future


def _dense(tensor: Tensor) -> Tensor:
    return tensor.detach().clone(memory_format=torch.contiguous_format)


def _joined(tensors: Tensors) -> Tensor:
    return torch.cat([tensor.detach().reshape(-1) for tensor in tensors])


def _counts(tensors: Tensors) -> list[int]:
    return [tensor.numel() for tensor in tensors]


def _filled(targets: Tensors, results: Tensors) -> dist.Work:
    for target, result in zip(targets, results, strict=True):
        target.data.copy_(result.view(target.shape))
    return _Work(targets)
