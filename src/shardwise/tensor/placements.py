"""Placements, the public spelling of a layout: one for each mesh axis."""

import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import ClassVar, NamedTuple

from shardwise.mesh import DeviceMesh, UsageError
from shardwise.tensor.layout import Layout
from shardwise.tensor.sharding import Factor, Sharding, blocks_of, chunk_sizes, outer_part, scaled


class Placement:
    """What one mesh axis does with a tensor."""

    def is_shard(self, dim: int | None = None) -> bool:
        """Whether this is a `Shard`, and of `dim` if that is given."""
        return isinstance(self, Shard) and dim in (None, self.dim)

    def is_replicate(self) -> bool:
        """Whether this is `Replicate()`."""
        return isinstance(self, Replicate)

    def is_partial(self, reduce_op: str | None = None) -> bool:
        """Whether this is a `Partial`, with `reduce_op` if one is given."""
        return isinstance(self, Partial) and reduce_op in (None, self.reduce_op)


Placements = Sequence[Placement] | None


@dataclass(frozen=True)
class Replicate(Placement):
    """Every rank along the axis holds the same values."""


@dataclass(frozen=True, repr=False)
class Partial(Placement):
    """A partial sum: the value is the sum of what the ranks along the axis hold.

    `from_local` and the outputs of `local_map` also take the `reduce_op` "avg", "min", "max" or "product".
    """

    LINEAR_REDUCE_OPS: ClassVar = ("sum", "avg")
    ALL_REDUCE_OPS: ClassVar = (*LINEAR_REDUCE_OPS, "min", "max", "product")
    reduce_op: str = "sum"

    def __post_init__(self) -> None:
        if self.reduce_op not in self.ALL_REDUCE_OPS:
            raise ValueError(f"reduce_op is one of {', '.join(self.ALL_REDUCE_OPS)}, not {self.reduce_op!r}.")

    def __repr__(self) -> str:
        return "Partial()" if self.reduce_op == "sum" else f"Partial({self.reduce_op!r})"


class _Seen(NamedTuple):
    """What a Shard that was read off a tensor knows about that tensor."""

    ndim: int
    depth: int  # how many other axes shard the dim before this one
    outer: tuple[int, ...]  # the lengths that they leave
    sizes: tuple[int, ...]  # the lengths that this one leaves


@dataclass(frozen=True, eq=False, repr=False)
class Shard(Placement):
    """Each rank along the axis holds a part of `dim`.

    The dim is read as `blocks` equal parts, each is split in steps of `unit`, and rank r gets `sizes[r]` steps.
    Without `sizes` the steps are shared out as `torch.chunk` does. A later axis with the same dim and `blocks` splits
    the shards of the earlier one, and its `sizes` may list all the resulting shards. A Shard read from a tensor equals
    every Shard that would split that tensor in the same way.
    """

    dim: int
    sizes: Sequence[int] | None = None
    blocks: int = field(default=1, kw_only=True)
    unit: int = field(default=1, kw_only=True)
    _seen: _Seen | None = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        object.__setattr__(self, "dim", operator.index(self.dim))
        if self.sizes is not None:
            object.__setattr__(self, "sizes", tuple(operator.index(size) for size in self.sizes))
        if operator.index(self.blocks) < 1 or operator.index(self.unit) < 1 or min(self.sizes or (0,)) < 0:
            raise ValueError(f"{self} cannot be: blocks and unit must be at least 1, and sizes at least 0.")

    @staticmethod
    def local_shard_size_and_offset(curr_local_size: int, num_chunks: int, rank: int) -> tuple[int, int]:
        """The length and the start of shard `rank`, where a length is split as by `torch.chunk`."""
        sizes = chunk_sizes(curr_local_size, num_chunks)
        return sizes[rank], sum(sizes[:rank])

    def _split(self, outer: Sequence[int], ranks: int) -> tuple[int, ...]:
        """The lengths left when each of the lengths `outer` is split over `ranks` ranks."""
        if any(length % self.unit for length in outer):
            raise ValueError(f"{self} cannot shard a length of {_listed(outer)}. Use a unit that divides it.")
        if self.sizes is None:
            return tuple(size * self.unit for length in outer for size in chunk_sizes(length // self.unit, ranks))
        sizes = tuple(size * self.unit for size in self.sizes) * (len(outer) if len(self.sizes) == ranks else 1)
        if [sum(sizes[start : start + ranks]) for start in range(0, len(sizes), ranks)] != list(outer) or (
            len(sizes) != len(outer) * ranks
        ):
            steps = _listed([length // self.unit for length in outer])
            raise ValueError(f"{self} does not fit. Give one size for each of {ranks} ranks, adding up to {steps}.")
        return sizes

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Shard):
            return NotImplemented
        if (self.dim, self.sizes, self.blocks, self.unit) == (other.dim, other.sizes, other.blocks, other.unit):
            return True
        return self._means(other) or other._means(self)

    def _means(self, other: "Shard") -> bool:
        seen = self._seen
        if seen is None or other.dim not in (self.dim, self.dim - seen.ndim) or other.blocks != self.blocks:
            return False
        try:
            return other._split(seen.outer, len(seen.sizes) // len(seen.outer)) == seen.sizes
        except ValueError:
            return False

    def __hash__(self) -> int:
        return hash(self.blocks)  # the only field that equal Shards are sure to share

    def __repr__(self) -> str:
        words = [str(self.dim)] + ([] if self.sizes is None else [f"sizes={self.sizes}"])
        words += [f"{name}={value}" for name, value in (("blocks", self.blocks), ("unit", self.unit)) if value != 1]
        return f"Shard({', '.join(words)})"


def checked(mesh: DeviceMesh, placements: Placements) -> tuple[Placement, ...]:
    """The placements as a tuple, with None read as replicated."""
    if not isinstance(mesh, DeviceMesh):
        raise TypeError(f"device_mesh must be a shardwise DeviceMesh, such as sw.make_mesh(dp=2), not {mesh!r}.")
    if placements is None:
        return (Replicate(),) * mesh.ndim
    if not isinstance(placements, Sequence) or not all(isinstance(each, Placement) for each in placements):
        raise TypeError(f"placements must be a list of sw.Shard, sw.Replicate() or sw.Partial(), not {placements!r}.")
    if len(placements) != mesh.ndim:
        raise ValueError(f"{mesh} has {mesh.ndim} axes, but the placements are {list(placements)}. Give one per axis.")
    return tuple(placements)


def shards_by_dim(placements: Sequence[Placement], ndim: int) -> dict[int, list[tuple[int, Shard]]]:
    """For each sharded dim, the axes and Shards that split it, outermost first."""
    found: dict[int, list[tuple[int, Shard]]] = {}
    for axis, shard in enumerate(placements):
        if isinstance(shard, Shard):
            if not -ndim <= shard.dim < ndim:
                raise ValueError(f"{shard} cannot shard a tensor of {ndim} dims. Name one of its dims, or Replicate().")
            found.setdefault(shard.dim % ndim, []).append((axis, shard))
    for shards in found.values():
        shards.sort(key=lambda pair: (pair[1].blocks, pair[1]._seen.depth if pair[1]._seen else pair[0]))
    return found


def to_layout(mesh: DeviceMesh, shape: Sequence[int], placements: Placements) -> Layout:
    placements = checked(mesh, placements)
    partial = tuple(axis for axis, each in enumerate(placements) if each.is_partial())
    for axis in partial:
        if not placements[axis].is_partial("sum"):
            raise UsageError(f"{placements[axis]} can only describe shards that you have. Use DTensor.from_local.")
    return Layout(mesh, shape, to_shardings(mesh.shape, shape, placements), partial)


def to_shardings(grid: Sequence[int], shape: Sequence[int], placements: Sequence[Placement]) -> list[Sharding]:
    """Each dim's sharding on a mesh of shape `grid`."""
    by_dim = shards_by_dim(placements, len(shape))
    return [_to_sharding(length, by_dim.get(dim, []), grid) for dim, length in enumerate(shape)]


def _to_sharding(length: int, shards: list[tuple[int, Shard]], grid: Sequence[int]) -> Sharding:
    factors: list[Factor] = []
    for axis, shard in shards:
        if length % shard.blocks:
            raise ValueError(f"{shard} cannot shard a dim of length {length}. Use a number of blocks that divides it.")
        period = length // shard.blocks
        last = Factor(period, (), (period,))
        if factors and factors[-1].length == period:
            last = factors.pop()
        elif factors:
            outer = factors[-1]
            if any(size % period for size in outer.sizes):
                raise ValueError(f"The blocks of {shard} cross another axis's shards. Give that axis unit={period}.")
            factors[-1] = Factor(outer.length // period, outer.axes, tuple(size // period for size in outer.sizes))
        factors.append(Factor(period, (*last.axes, axis), shard._split(last.sizes, grid[axis])))
    return tuple(factors)


def to_placements(layout: Layout) -> tuple[Placement, ...]:
    grid = layout.mesh.shape
    placements: list[Placement] = [Partial() if axis in layout.partial else Replicate() for axis in range(len(grid))]
    for dim, sharding in enumerate(layout.shardings):
        sharding = _nested(sharding)
        blocks = blocks_of(layout.shape[dim], sharding)
        for index, factor in enumerate(sharding):
            whole = scaled(factor, math.prod(inner.length for inner in sharding[index + 1 :]))
            for depth, axis in enumerate(factor.axes):
                outer, sizes = outer_part(whole, depth, grid).sizes, outer_part(whole, depth + 1, grid).sizes
                # The lengths of several factors cannot be told from the shards, so they are always written out.
                usual = len(sharding) == 1 and Shard(dim)._split(outer, grid[axis]) == sizes
                seen = _Seen(len(layout.shape), depth, outer, sizes)
                placements[axis] = Shard(dim, None if usual else sizes, blocks=blocks, _seen=seen)
            blocks *= factor.length
    return tuple(placements)


def _nested(sharding: Sharding) -> Sharding:
    """Folds each factor of length 1 into the next, since `blocks` could not tell the two apart."""
    factors: list[Factor] = []
    for factor in sharding:
        if factors and factors[-1].length == 1:
            one = factors.pop()
            sizes = tuple(held * size for held in one.sizes for size in factor.sizes)
            factor = Factor(factor.length, one.axes + factor.axes, sizes)
        factors.append(factor)
    return tuple(factors)


def _listed(lengths: Sequence[int]) -> str:
    return " and ".join(map(str, dict.fromkeys(lengths)))
