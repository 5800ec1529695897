"""What the transport's tests do on each rank."""

import time
from datetime import timedelta

import torch.distributed as dist

import shardwise as sw


def use_backend(folder, backend="shardwise", timeout=60):
    """Replaces the process group that `sw.launch` made with one of `backend`."""
    rank, size = dist.get_rank(), dist.get_world_size()
    dist.barrier()
    dist.destroy_process_group()
    store = dist.FileStore(f"{folder}/{backend}", size)
    dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=timedelta(seconds=timeout))


def failure(call, *arguments):
    """The message of the CollectiveError that `call` must raise within 5 seconds."""
    start = time.monotonic()
    try:
        call(*arguments)
    except sw.CollectiveError as error:
        assert time.monotonic() - start < 5, error
        return str(error)
    raise AssertionError(f"{call.__name__} raised nothing")
