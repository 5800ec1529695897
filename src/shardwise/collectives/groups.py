"""The ways to name a group of ranks."""

import operator
from collections.abc import Sequence
from typing import TypeAlias

import torch.distributed as dist

from shardwise.mesh import DeviceMesh
from shardwise.runtime.world import current
from shardwise.transport.group import Group

GroupLike: TypeAlias = Group | DeviceMesh | dist.ProcessGroup | Sequence[int] | None


def resolve(group: GroupLike) -> Group:
    """The group that None (the world), a 1-D mesh, a list of ranks or a torch.distributed process group stands for."""
    if group is None:
        return current().everyone
    if isinstance(group, DeviceMesh):
        if group.ndim != 1:
            raise ValueError(f"A group is a mesh with one axis, but {group} has {group.ndim}. Pick one: mesh[name].")
        return group._group((0,))
    if isinstance(group, list | tuple | range):
        return _of_ranks(group)
    if isinstance(group, Group):
        return group
    if isinstance(group, dist.ProcessGroup):
        return _of_ranks(dist.get_process_group_ranks(group))
    if group is dist.GroupMember.NON_GROUP_MEMBER:
        raise ValueError(f"Rank {current().rank} is not in this process group. Only its members may make the call.")
    raise TypeError(f"A group is None, a 1-D mesh, a list of ranks or a process group, not {group!r}.")


def member(group: Group, index: int, role: str) -> int:
    """Checks `index`, the argument named `role`, which counts within `group`."""
    try:
        index = operator.index(index)
    except TypeError:
        raise TypeError(f"{role} is the number of a rank, not {index!r}.") from None
    if not 0 <= index < group.size:
        raise ValueError(
            f"{role} is {index}, but it counts within the group {list(group.ranks)}: use 0 to {group.size - 1}."
        )
    return index


def _of_ranks(listed: Sequence[int]) -> Group:
    world = current()
    try:
        ranks = tuple(map(operator.index, listed))
    except TypeError:
        raise TypeError(f"A group is a flat list of ranks, such as [0, 1], not {listed!r}.") from None
    if not ranks or len(set(ranks)) != len(ranks) or min(ranks) < 0 or max(ranks) >= world.size:
        raise ValueError(f"A group holds different ranks from 0 to {world.size - 1}, but this one is {list(ranks)}.")
    if world.rank not in ranks:
        raise ValueError(f"Rank {world.rank} is not in the group {list(ranks)}. Only its members may make the call.")
    return world.group(ranks)
