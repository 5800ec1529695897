"""A named grid of ranks."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist

from shardwise.runtime.process_groups import new_process_group, process_group
from shardwise.runtime.world import World, current
from shardwise.transport.group import Group


class UsageError(ValueError, RuntimeError):
    """A bad argument for which code written for PyTorch expects a RuntimeError."""


class _AxisError(UsageError, KeyError):
    __str__ = ValueError.__str__  # a KeyError would show its message in quotes


class DeviceMesh:
    """A grid of any ranks in any order. Making one never communicates, so ranks outside it need not take part.

    Equal meshes are one object on each rank, which lets plans compare and hash them by identity. Within `with mesh:` it
    is the default `device_mesh`. `backend_override` has a (backend, options) pair for each axis's `get_group`; the
    members of an axis for which either is not None make that group at once.
    """

    device_type: str
    mesh_dim_names: tuple[str, ...] | None
    shape: tuple[int, ...]
    ndim: int
    _ranks: tuple[int, ...]  # in row-major order
    _coordinate: tuple[int, ...] | None
    _world: World
    _groups: dict[tuple[int, ...], Group]
    _process_groups: dict[int, Any]  # those that the user chose, by axis
    _flattened: dict[str, "DeviceMesh"]
    _time: int | None = None  # the axis whose members run one after another; only a microbatch's mesh has one

    def __new__(
        cls,
        device_type: str,
        mesh: Any = None,
        *,
        mesh_dim_names: Sequence[str] | None = None,
        backend_override: Sequence[tuple[str | None, Any]] | None = None,
    ) -> "DeviceMesh":
        world = current()
        shape, ranks = _read_grid(mesh, world.size)
        names = None if mesh_dim_names is None else tuple(mesh_dim_names)
        if names is not None and not len(names) == len(set(names)) == len(shape):
            raise UsageError(f"A mesh of shape {shape} needs {len(shape)} different axis names, not {names}.")
        device_type = torch.device(device_type).type
        known = world.state.setdefault(DeviceMesh, {})
        key = (device_type, shape, ranks, names)
        if key not in known:
            self = known[key] = super().__new__(cls)
            self.device_type, self.shape, self._ranks, self.mesh_dim_names = key
            self.ndim = len(shape)
            self._coordinate = self._coordinate_of(world.rank)
            self._world = world
            self._groups, self._process_groups, self._flattened = {}, {}, {}
        if backend_override is not None:
            known[key]._override_backends(backend_override)
        return known[key]

    @staticmethod
    def from_group(
        group: Any, device_type: str, mesh: Any = None, *, mesh_dim_names: Sequence[str] | None = None
    ) -> "DeviceMesh":
        """The mesh of a process group's ranks. A list of groups, one for each axis, needs the grid as `mesh`."""
        groups = list(group) if isinstance(group, list | tuple) else [group]
        members = [each.ranks if isinstance(each, Group) else dist.get_process_group_ranks(each) for each in groups]
        if mesh is None and len(groups) != 1:
            raise ValueError(f"{len(groups)} groups do not tell where the other ranks are. Give the grid as mesh=.")
        made = DeviceMesh(device_type, members[0] if mesh is None else mesh, mesh_dim_names=mesh_dim_names)
        if [made._ranks_along((axis,)) for axis in range(made.ndim)] != list(map(tuple, members)):
            raise ValueError(f"The groups {members} are not this rank's axes of {made}. Give one for each, in order.")
        made._process_groups.update(enumerate(groups))
        return made

    @property
    def mesh(self) -> torch.Tensor:
        """The grid of ranks."""
        return torch.tensor(self._ranks, device="cpu").view(self.shape)

    def size(self, mesh_dim: int | str | None = None) -> int:
        """The number of ranks in the mesh, or along one axis."""
        return len(self._ranks) if mesh_dim is None else self.shape[self._axis(mesh_dim)]

    def get_coordinate(self) -> tuple[int, ...] | None:
        """This rank's place in the grid, or None outside the mesh."""
        return self._coordinate

    def get_local_rank(self, mesh_dim: int | str | None = None) -> int:
        """This rank's place along one axis."""
        return self._inside()[self._one_axis(mesh_dim)]

    def get_rank(self) -> int:
        """This rank's number in the job."""
        return self._world.rank

    def get_group(self, mesh_dim: int | str | None = None) -> Any:
        """This rank's `torch.distributed` group along one axis. Under `simulate`, only shardwise's calls take it."""
        if mesh_dim in self._flattened:
            return self._flattened[mesh_dim].get_group()
        axis = self._one_axis(mesh_dim)
        if axis in self._process_groups:
            return self._process_groups[axis]
        return process_group(self._world, self._ranks_along((axis,)), self.device_type)

    def get_all_groups(self) -> list[Any]:
        """The `get_group` of each axis."""
        return [self.get_group(axis) for axis in range(self.ndim)]

    def __getitem__(self, names: str | tuple[str, ...]) -> "DeviceMesh":
        """The sub-mesh along the named axes that holds this rank. Outside the mesh, the first such sub-mesh."""
        names = names if isinstance(names, tuple) else (names,)
        if len(names) == 1 and names[0] in self._flattened:
            return self._flattened[names[0]]
        axes = tuple(self._axis(name) for name in names)
        ranks = [self._rank_at(place) for place in self._along(axes, self._coordinate or (0,) * self.ndim)]
        grid = torch.tensor(ranks, device="cpu").view([self.shape[axis] for axis in axes])
        kept = None if self.mesh_dim_names is None else [self.mesh_dim_names[axis] for axis in axes]
        part = DeviceMesh(self.device_type, grid, mesh_dim_names=kept)
        part._process_groups.update({axes.index(a): group for a, group in self._process_groups.items() if a in axes})
        return part

    def __enter__(self) -> "DeviceMesh":
        current().state.setdefault(given_or_entered, []).append(self)
        return self

    def __exit__(self, *error: object) -> None:
        current().state[given_or_entered].pop()

    def __repr__(self) -> str:
        if self.mesh_dim_names is None:
            return f"DeviceMesh({self.device_type!r}, {self.mesh.tolist()})"
        return f"DeviceMesh({self.device_type!r}, {self.mesh.tolist()}, mesh_dim_names={self.mesh_dim_names})"

    def __reduce__(self) -> tuple[Any, ...]:
        return _rebuild, (self.device_type, self.mesh.tolist(), self.mesh_dim_names)

    @property
    def _base(self) -> "DeviceMesh":
        """This mesh without the axis of time."""
        return self

    def _axis(self, axis: int | str) -> int:
        names = self.mesh_dim_names or ()
        if isinstance(axis, str) and axis in names:
            return names.index(axis)
        if isinstance(axis, int) and -self.ndim <= axis < self.ndim:
            return axis % self.ndim
        raise _AxisError(f"The mesh has no axis {axis!r}. Its axes are {list(names or range(self.ndim))}.")

    def _one_axis(self, axis: int | str | None) -> int:
        if axis is None and self.ndim > 1:
            raise UsageError(f"{self} has several axes. Say which one is meant.")
        return self._axis(axis or 0)

    def _flatten(self, mesh_dim_name: str | None = None) -> "DeviceMesh":
        """These ranks on one axis, which the meshes that this one is a slice of then know by name, as in PyTorch."""
        names = self.mesh_dim_names
        if names is None:
            raise UsageError(f"{self} has no axis names to flatten. Make it with mesh_dim_names=.")
        name = mesh_dim_name or "_".join(names)
        flat = DeviceMesh(self.device_type, self._ranks, mesh_dim_names=(name,))
        wider = [each for each in self._world.state[DeviceMesh].values() if {*names} <= {*(each.mesh_dim_names or ())}]
        for other in [each for each in wider if each[names] is self and flat is not self]:
            if name in other.mesh_dim_names or other._flattened.setdefault(name, flat) is not flat:
                raise UsageError(f"{other} has an axis {name!r} already. Give the flattened one another name.")
        return flat

    def _get_root_mesh(self) -> "DeviceMesh":
        """For DDP's `device_mesh=`. Equal meshes are one object, so none is a slice of any one other."""
        return self

    def _override_backends(self, choices: Sequence[tuple[str | None, Any]]) -> None:
        if len(choices) != self.ndim or not all(isinstance(each, tuple) and len(each) == 2 for each in choices):
            raise ValueError(f"backend_override needs a (backend, options) pair for each of {self.ndim} axes.")
        for axis, choice in enumerate(choices):
            if choice != (None, None) and self._coordinate is not None:
                self._process_groups[axis] = new_process_group(self._world, self._ranks_along((axis,)), *choice)

    def _inside(self) -> tuple[int, ...]:
        if self._coordinate is None:
            raise ValueError(f"Rank {self._world.rank} is not in {self}. Guard the call with mesh.get_coordinate().")
        return self._coordinate

    def _coordinate_of(self, rank: int) -> tuple[int, ...] | None:
        if rank not in self._ranks:
            return None
        index = self._ranks.index(rank)
        return tuple(index // math.prod(self.shape[axis + 1 :]) % size for axis, size in enumerate(self.shape))

    def _rank_at(self, coordinate: Sequence[int]) -> int:
        index = 0
        for place, size in zip(coordinate, self.shape, strict=True):
            index = index * size + place
        return self._ranks[index]

    def _along(self, axes: tuple[int, ...], through: Sequence[int]) -> list[tuple[int, ...]]:
        """The coordinates that differ from `through` only on `axes`, in row-major order of `axes`."""
        found = []
        for places in itertools.product(*(range(self.shape[axis]) for axis in axes)):
            moved = dict(zip(axes, places, strict=True))
            found.append(tuple(moved.get(axis, place) for axis, place in enumerate(through)))
        return found

    def _ranks_along(self, axes: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(self._rank_at(place) for place in self._along(axes, self._inside()))

    def _group(self, axes: tuple[int, ...]) -> Group:
        """This rank and those that differ from it only on `axes`."""
        if axes not in self._groups:
            self._groups[axes] = self._world.group(self._ranks_along(axes))
        return self._groups[axes]


def given_or_entered(mesh: DeviceMesh | None) -> DeviceMesh:
    """`mesh`, or else that of the innermost `with mesh:`."""
    if mesh is not None:
        return mesh
    entered = current().state.get(given_or_entered)
    if not entered:
        raise UsageError("No mesh is given. Pass device_mesh=, or make the call within `with mesh:`.")
    return entered[-1]


def make_mesh(spec: str | None = None, /, *, device_type: str | None = None, **sizes: int) -> DeviceMesh:
    """A mesh over the whole world, from `make_mesh(dp=2, tp=2)` or `make_mesh("dp=2,tp=2")`. One size may be -1."""
    if spec is not None and sizes:
        raise ValueError("Give the mesh as a string or as keywords, not both.")
    sizes = _checked(sizes) if spec is None else parse_mesh(spec)
    world = current()
    fixed = math.prod(size for size in sizes.values() if size != -1)
    shape = [world.size // fixed if size == -1 else size for size in sizes.values()]
    if math.prod(shape) != world.size:
        text = ",".join(f"{name}={size}" for name, size in sizes.items())
        needs = f"a multiple of {fixed}" if -1 in sizes.values() else fixed
        raise ValueError(
            f"The mesh {text} needs {needs} ranks, but the job has {world.size}. "
            f"Change the sizes, or start {fixed} ranks, as in `shardwise run -n {fixed} SCRIPT`."
        )
    grid = torch.arange(world.size, device="cpu").view(shape)
    return DeviceMesh(device_type or world.device.type, grid, mesh_dim_names=tuple(sizes))


def parse_mesh(spec: str) -> dict[str, int]:
    """Reads "dp=2,tp=2" as {"dp": 2, "tp": 2}."""
    if not isinstance(spec, str):
        raise TypeError(f"A mesh is written as a string such as 'dp=2,tp=2', not as {spec!r}.")
    sizes: dict[str, int] = {}
    for part in spec.split(","):
        name, _, size = (word.strip() for word in part.partition("="))
        if not name.isidentifier() or not size.removeprefix("-").isdecimal():
            raise ValueError(f"Cannot read the mesh {spec!r}. Write it as axis=size pairs, such as 'dp=2,tp=2'.")
        if name in sizes:
            raise ValueError(f"The mesh {spec!r} names the axis {name!r} twice. Give each axis once.")
        sizes[name] = int(size)
    return _checked(sizes)


def _checked(sizes: dict[str, int]) -> dict[str, int]:
    if not sizes:
        raise ValueError("A mesh needs at least one axis, as in make_mesh(dp=2).")
    for name, size in sizes.items():
        if type(size) is not int or (size < 1 and size != -1):
            raise ValueError(f"The mesh axis {name!r} has size {size!r}. Use a positive integer, or -1 for the rest.")
    if list(sizes.values()).count(-1) > 1:
        raise ValueError("Only one axis of a mesh may have size -1. Give the other sizes.")
    return sizes


def _read_grid(mesh: Any, world_size: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
    try:
        grid = torch.atleast_1d(torch.as_tensor(mesh, device="cpu"))
    except (TypeError, ValueError, RuntimeError) as error:
        raise ValueError(f"A mesh is a rectangular grid of ranks, such as [[0, 1], [2, 3]], not {mesh!r}.") from error
    ranks = tuple(grid.flatten().tolist())
    valid = all(type(rank) is int and 0 <= rank < world_size for rank in ranks)
    if not ranks or not valid or len(set(ranks)) != len(ranks):
        raise UsageError(f"A mesh holds different ranks from 0 to {world_size - 1}, but this one is {grid.tolist()}.")
    return tuple(grid.shape), ranks


def _rebuild(device_type: str, mesh: Any, names: tuple[str, ...] | None) -> DeviceMesh:
    return DeviceMesh(device_type, mesh, mesh_dim_names=names)
