"""The private side of torch.distributed's table of process groups."""

import contextlib
import hashlib
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d


def is_alive(group: dist.ProcessGroup) -> bool:
    return group in c10d._world.pg_map


def members_only_group(ranks: Sequence[int], serial: int, backend: str | None, options: Any) -> dist.ProcessGroup:
    """A new group of `ranks`, in that order. Only they call this, with a `serial` that they have not used before.

    `new_group` names a group by how many came before it, which differs once ranks make only the groups that they need.
    """
    name: Any = "mesh_" + hashlib.blake2b(repr((tuple(ranks), serial)).encode(), digest_size=12).hexdigest()
    default: Any = dist.group.WORLD
    if isinstance(c10d._world, _PerThreadTable):
        return enrolled(default.new_group(ranks), ranks, name)
    default_backend, store = c10d._world.pg_map[default]
    chosen = dist.Backend(backend or default_backend)
    # With a bound device NCCL would split the default communicator, which every rank of the job must join in.
    bound = default.bound_device_id
    if bound is not None:
        default.bound_device_id = None
    try:
        timeout = options._timeout if options is not None else c10d._get_default_timeout(chosen)
        place = ranks.index(dist.get_rank())
        group, _ = c10d._new_process_group_helper(len(ranks), place, list(ranks), chosen, store, name, options, timeout)
    finally:
        if bound is not None:
            default.bound_device_id = bound
    c10d._world.pg_group_ranks[group] = {rank: place for place, rank in enumerate(ranks)}
    return group


def enrolled(group: Any, ranks: Sequence[int], name: Any) -> dist.ProcessGroup:
    """Enters a group that was made by hand into the table."""
    group.setGroupName(name)
    places = {rank: place for place, rank in enumerate(ranks)}
    c10d._register_pg_in_world(group, group.name(), group.get_group_store(), name, f"cpu:{group.name()}", places)
    return group


class _PerThreadTable(threading.local):
    def __init__(self) -> None:
        self.default_pg = None
        self.group_count = 0
        self.comms: list[Any] = []
        for name in ("map", "names", "group_ranks", "backend_config", "to_tag", "coalesce_state"):
            setattr(self, f"pg_{name}", {})
        self.tags_to_pg: dict[str, Any] = {}


@contextlib.contextmanager
def table_per_thread() -> Iterator[None]:
    """While this is entered, each thread sees torch.distributed as a process of its own would."""
    isolate = torch._C._distributed_c10d._set_thread_isolation_mode  # type: ignore[attr-defined]
    before, c10d._world = c10d._world, _PerThreadTable()  # type: ignore[assignment]
    isolate(True)
    try:
        yield
    finally:
        isolate(False)
        c10d._world = before


@contextlib.contextmanager
def as_default_group(group: dist.ProcessGroup) -> Iterator[None]:
    """Makes `group` the world of a thread within `table_per_thread`."""
    c10d._world.default_pg = enrolled(group, range(group.size()), "world")
    try:
        yield
    finally:
        torch._C._distributed_c10d._unregister_all_process_groups()


def changes_how_ddp_reduces(module: torch.nn.parallel.DistributedDataParallel) -> bool:
    """Whether anything but an average of the gradients is asked of this wrapper."""
    return bool(module.static_graph or module._comm_hooks)
