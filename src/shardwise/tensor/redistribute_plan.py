"""Plans the steps that take a shard from one layout to another with the least traffic. Nothing here communicates.

Every step is a linear map of the ranks' shards, so its backward is its transpose.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from shardwise.tensor.layout import CACHE_SIZE, Layout, contiguous_strides
from shardwise.tensor.sharding import Spans, joined, outer_part, scaled
from shardwise.transport.group import Group

Region = tuple[Spans, ...]
"""The product of some ranges of each dim."""


class Part(NamedTuple):
    """Some elements of a shard: `shard[where]`, which has `shape`."""

    where: tuple[Any, ...]
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in a buffer


class Side(NamedTuple):
    """A shard as an exchange sees it: what it sends to each member, or receives from each."""

    shape: tuple[int, ...]
    parts: tuple[Part | None, ...]  # None: no elements
    counts: tuple[int, ...]
    exact: bool  # each element is in exactly one part
    direct: bool  # and the parts lie one after another in memory, so the shard is its own buffer


class Exchange(NamedTuple):
    """An all_gather has one source part, a reduce_scatter one target part, and a copy one of each."""

    op: str
    group: Group | None  # None for a copy, and on a rank that takes no part
    source: Side
    target: Side
    note: str

    def transposed(self) -> "Exchange":
        op = {"all_gather": "reduce_scatter", "reduce_scatter": "all_gather"}.get(self.op, self.op)
        return Exchange(op, self.group, self.target, self.source, self.note)


class Take(NamedTuple):
    """Keeps a part of the shard."""

    where: tuple[Any, ...]


class Sum(NamedTuple):
    """All-reduces a partial sum along `axes`."""

    axes: tuple[int, ...]


class Once(NamedTuple):
    """Turns replicas into a partial sum: one rank keeps the value, and the others hold zeros."""

    keep: bool


Step = Exchange | Take | Sum | Once


@functools.lru_cache(CACHE_SIZE)
def plan_move(source: Layout, target: Layout) -> tuple[Step, ...]:
    if source.mesh is not target.mesh:
        return _between_meshes(source, target)
    grid = source.mesh.shape
    summed = [axis for axis in source.partial if axis not in target.partial and grid[axis] > 1]
    scattered = tuple(axis for axis in summed if axis in target.homes)
    reduced = tuple(axis for axis in summed if axis not in target.homes)
    changed = [
        axis for axis in sorted(source.homes) if grid[axis] > 1 and _owners(source, axis) != _owners(target, axis)
    ]
    moving = tuple(axis for axis in changed if axis not in target.partial)

    if reduced:  # on whichever side the shards are smaller
        if _shards(source) > _shards(target):
            return (Sum(reduced), *plan_move(source.with_partial(set(source.partial) - set(reduced)), target))
        return (*plan_move(source, target.with_partial({*target.partial, *reduced})), Sum(reduced))
    if scattered and changed:
        middle = target.unsharded(scattered).with_partial({*target.partial, *scattered})
        return plan_move(source, middle) + plan_move(middle, target)

    steps: list[Step] = []
    if scattered:
        steps.append(_exchange("reduce_scatter", source, target, scattered))
    elif moving:
        gathers = not any(axis in target.homes for axis in moving)
        steps.append(_exchange("all_gather" if gathers else "all_to_all", source, target, moving))
    elif changed:  # a sharded dim becomes a partial sum when zeros stand for the other ranks' shards
        steps.append(_exchange("copy", source, target, ()))
    elif source.local_shape != target.local_shape:
        steps.append(Take(part_within(target, source)))
    copies = [axis for axis in target.partial if axis in source.replicated]
    if copies:
        steps.append(Once(not any(source.coordinate[axis] for axis in copies)))
    return tuple(steps)


def part_within(inner: Layout, outer: Layout) -> tuple[Any, ...]:
    """The index of this rank's shard in `inner` within its larger one in `outer`."""
    return _part(_within(inner.spans(), outer.spans())).where


def _shards(layout: Layout) -> int:
    return math.prod(layout.mesh.shape[axis] for axis in layout.homes)


def _owners(layout: Layout, axis: int) -> Any:
    """A value that is equal for two layouts in which `axis` shares out the same elements in the same way."""
    dim = layout.homes.get(axis)
    sharding = () if dim is None else layout.shardings[dim]
    for index, factor in enumerate(sharding):
        if axis in factor.axes:
            grid = layout.mesh.shape
            outer = outer_part(factor, factor.axes.index(axis) + 1, grid)
            outer = outer._replace(axes=tuple(each for each in outer.axes if grid[each] > 1))
            return dim, scaled(outer, math.prod(inner.length for inner in sharding[index + 1 :]))
    return None


def _exchange(op: str, source: Layout, target: Layout, axes: tuple[int, ...]) -> Exchange:
    members = source.mesh._along(axes, source.coordinate)
    held, wanted = source.spans(), target.spans()
    sends = [wanted] if op == "all_gather" else [target.spans(member) for member in members]
    receives = [held] if op == "reduce_scatter" else [source.spans(member) for member in members]
    group = source.mesh._group(axes) if axes and not source.outside else None
    sides = _side(source.local_shape, held, sends), _side(target.local_shape, wanted, receives)
    return Exchange(op, group, *sides, f"{source} -> {target}")


def plan_regrouping(group: Group, held: Sequence[Region], wanted: Sequence[Region], note: str) -> Exchange:
    """An all-to-all between shares that need no layout. Each element is held once, and wanted at least once."""

    def side(own: Region, others: Sequence[Region]) -> Side:
        return _side(tuple(sum(stop - start for start, stop in spans) for spans in own), own, others)

    return Exchange("all_to_all", group, side(held[group.index], wanted), side(wanted[group.index], held), note)


def _between_meshes(source: Layout, target: Layout) -> tuple[Step, ...]:
    if source.mesh.shape == target.mesh.shape and source.mesh._ranks == target.mesh._ranks:
        return plan_move(Layout(target.mesh, source.shape, source.shardings, source.partial), target)
    if source.partial:
        return plan_move(source, source.with_partial(())) + plan_move(source.with_partial(()), target)
    if target.partial:
        return plan_move(source, target.with_partial(())) + plan_move(target.with_partial(()), target)

    world, replicated = source.mesh._world, source.replicated
    ranks = tuple(sorted({*source.mesh._ranks, *target.mesh._ranks}))

    def serves(sender: int, receiver: int) -> bool:
        """A rank takes each shard from itself if it can, and otherwise the replicas take turns."""
        place = source.mesh._coordinate_of(sender)
        if place is None or receiver not in target.mesh._ranks:
            return False
        replicas = [source.mesh._rank_at(each) for each in source.mesh._along(replicated, place)]
        return sender == (receiver if receiver in replicas else replicas[ranks.index(receiver) % len(replicas)])

    sends = [target.spans(target.mesh._coordinate_of(rank)) if serves(world.rank, rank) else None for rank in ranks]
    receives = [source.spans(source.mesh._coordinate_of(rank)) if serves(rank, world.rank) else None for rank in ranks]
    sides = _side(source.local_shape, source.spans(), sends), _side(target.local_shape, target.spans(), receives)
    group = world.group(ranks) if world.rank in ranks else None
    return (Exchange("all_to_all", group, *sides, f"{source} -> {target}"),)


def _side(shape: tuple[int, ...], shard: Region, others: Sequence[Region | None]) -> Side:
    regions = [None if other is None else _within(other, shard) for other in others]
    regions = [region if region is not None and all(region) else None for region in regions]
    parts = tuple(None if region is None else _part(region) for region in regions)
    counts = tuple(0 if part is None else math.prod(part.shape) for part in parts)
    filled = [region for region in regions if region is not None]
    # Two shards of one layout are the same or share nothing, so parts that differ do not overlap.
    exact = sum(counts) == math.prod(shape) and len(set(filled)) == len(filled)
    return Side(shape, parts, counts, exact, exact and _in_memory_order(shape, filled))


def _in_memory_order(shape: tuple[int, ...], regions: list[Region]) -> bool:
    dim = next((dim for dim, length in enumerate(shape) if length > 1), None)
    if dim is None or len(regions) < 2:
        return True
    return joined([span for region in regions for span in region[dim]]) == ((0, shape[dim]),)


def _within(region: Region, shard: Region) -> Region:
    """The elements of `region` that `shard` holds, counted in the shard."""
    return tuple(_overlap(*pair) for pair in zip(region, shard, strict=True))


def _overlap(wanted: Spans, held: Spans) -> Spans:
    found, offset, first = [], 0, 0
    for start, stop in held:
        while first < len(wanted) and wanted[first][1] <= start:
            first += 1
        index = first
        while index < len(wanted) and wanted[index][0] < stop:
            low, high = max(start, wanted[index][0]), min(stop, wanted[index][1])
            found.append((offset + low - start, offset + high - start))
            index += 1
        offset += stop - start
    return joined(found)


def _part(region: Region) -> Part:
    region = tuple(spans or ((0, 0),) for spans in region)
    scattered = sum(len(spans) > 1 for spans in region)
    index: list[Any] = []
    with torch.inference_mode(False):  # the plan outlives the call, and autograd may later save its indices
        for dim, spans in enumerate(region):
            if len(spans) == 1 and scattered < 2:
                index.append(slice(*spans[0]))
                continue
            places = torch.cat([torch.arange(*span, device="cpu") for span in spans])
            index.append(places if scattered == 1 else places.view(-1, *[1] * (len(region) - dim - 1)))
    shape = tuple(sum(stop - start for start, stop in spans) for spans in region)
    return Part(tuple(index), shape, contiguous_strides(shape))
