"""The torch.distributed groups that a mesh hands out. The library's own calls need none."""

from collections import Counter
from typing import Any

import torch.distributed as dist

from shardwise._torch.process_groups import is_alive, members_only_group
from shardwise.runtime.world import World
from shardwise.transport import BACKEND_NAME
from shardwise.transport.simulated import SimulatedFabric


def process_group(world: World, ranks: tuple[int, ...], device_type: str) -> Any:
    """The group of `ranks`, made when first asked for. Neither its backend nor NCCL waits for a peer to make one."""
    known = world.state.setdefault(process_group, {})
    group = known.get((ranks, device_type))
    if not isinstance(group, dist.ProcessGroup) or not is_alive(group):
        backend = BACKEND_NAME if device_type == "cpu" else dist.get_default_backend_for_device(device_type)
        if backend == "nccl" and not world.fabric.can_use_nccl(ranks):
            backend = "gloo"
        if _has_groups(world) and ranks == world.everyone.ranks and f"{device_type}:" in _serving(backend):
            return dist.group.WORLD
        group = known[ranks, device_type] = new_process_group(world, ranks, backend, None)
    return group


def new_process_group(world: World, ranks: tuple[int, ...], backend: str | None, options: Any) -> Any:
    """Where torch.distributed is not running, this is a group that only shardwise's own calls take."""
    if not _has_groups(world):
        return world.group(ranks)
    serials = world.state.setdefault(new_process_group, Counter())
    serials[ranks] += 1
    return members_only_group(ranks, serials[ranks], backend, options)


def _has_groups(world: World) -> bool:
    return dist.is_initialized() and isinstance(world.fabric, SimulatedFabric) == hasattr(dist.group.WORLD, "simulated")


def _serving(backend: str) -> str:
    """The default group's backends, as in "cpu:gloo". Gloo takes a GPU's tensors too, but through the host."""
    config = dist.get_backend_config()
    return config if backend == BACKEND_NAME or backend in config else ""
