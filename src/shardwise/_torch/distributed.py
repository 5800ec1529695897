"""What a process group written in Python needs from the private side of torch.distributed."""

import functools
from datetime import timedelta
from types import FrameType
from typing import Any

import torch
import torch.distributed as dist


class ProcessGroupBase(dist.ProcessGroup):
    """Stands in for what PyTorch would otherwise ask of a C++ backend, and maps private names to public ones."""

    def __init__(self, store: dist.Store, rank: int, size: int) -> None:
        super().__init__(rank, size)  # type: ignore[call-arg]
        self.batch: list[dist.Work] | None = None  # while calls are coalesced, the subclass adds their Works to it
        self._store = store
        self._name = self._description = ""

    def get_group_store(self) -> dist.Store:
        return self._store

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupName(self) -> str:
        return self._name

    def setGroupDesc(self, description: str) -> None:
        self._description = description

    def getGroupDesc(self) -> str:
        return self._description

    @property
    def _device_types(self) -> list[torch.device]:
        return [torch.device("cpu")]

    def _get_backend(self, device: torch.device) -> Any:
        return self

    def _get_backend_name(self) -> str:
        return self.name()

    supports_coalescing = supports_splitting = supports_time_estimate = False

    def _start_coalescing(self, device: torch.device) -> None:
        self.batch = []

    def _end_coalescing(self, device: torch.device) -> Any:
        batch, self.batch = self.batch or [], None
        return _Batch(batch)

    def _set_sequence_number_for_group(self) -> None:
        """Calls are counted from the start."""

    def _get_sequence_number_for_group(self) -> int:
        return self.calls_made()

    def _set_default_timeout(self, timeout: timedelta) -> None:
        self.set_timeout(timeout)

    def _allgather_base(self, *arguments: Any, **options: Any) -> Any:
        return self.all_gather_single(*arguments, **options)

    def _reduce_scatter_base(self, *arguments: Any, **options: Any) -> Any:
        return self.reduce_scatter_single(*arguments, **options)

    def calls_made(self) -> int:
        raise NotImplementedError


class WorkBase(dist.Work):
    def _source_rank(self) -> int:
        return self.source_rank()


class _Batch(dist.Work):
    def __init__(self, works: list[dist.Work]) -> None:
        super().__init__()
        self._works = works

    def wait(self, timeout: timedelta = timedelta(0)) -> bool:
        return all(work.wait(timeout) for work in self._works)

    def is_completed(self) -> bool:
        return all(work.is_completed() for work in self._works)


def is_autograd_engine(frame: FrameType | None) -> bool:
    """Whether `frame` is the one in which backward runs, so that C++ made the call, as DDP's reducer does."""
    return frame is not None and frame.f_code is _run_backward_code()


@functools.cache
def _run_backward_code() -> Any:
    return torch.autograd.graph._engine_run_backward.__code__


def all_gather_single(backend: Any, out: torch.Tensor, x: torch.Tensor) -> dist.Work:
    """The all-gather into one tensor, for which a C++ backend such as ProcessGroupNCCL has no public name."""
    return backend._allgather_base(out, x)


def reduce_scatter_single(backend: Any, out: torch.Tensor, x: torch.Tensor, op: Any) -> dist.Work:
    options = dist.ReduceScatterOptions()
    options.reduceOp = op
    return backend._reduce_scatter_base(out, x, options)
