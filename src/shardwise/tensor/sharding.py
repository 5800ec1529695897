"""How one dim is sharded. Everything here is a pure function of plain values.

A dim is a product of factors. A whole factor that follows a sharded one is folded into it, and a leading whole factor
is left implied, so a `Sharding` lists only the sharded factors, outermost first:

    31 samples on 4 ranks                   (31 as 8,8,8,7)
    9 heads of 64 in groups of 3, 2 ranks   (576 as 384,192)
    fused q, k and v of 768, 2 ranks        (768 as 384,384), which a dim of 2304 holds 3 times
    batch and length, sharded, flattened    (B sharded)(S sharded)
"""

import itertools
import math
from collections.abc import Collection, Sequence
from typing import NamedTuple


class Factor(NamedTuple):
    length: int
    axes: tuple[int, ...]  # the mesh axes that shard it, each inside the shards of the one before
    sizes: tuple[int, ...]  # the shards' lengths, in row-major order of `axes`


Sharding = tuple[Factor, ...]
Spans = tuple[tuple[int, int], ...]
"""Ascending, disjoint (start, stop) ranges of one dim."""


def chunk_sizes(length: int, shards: int) -> tuple[int, ...]:
    """The lengths that `torch.chunk` gives, with empty shards at the end."""
    step = -(-length // shards)
    return tuple(max(0, min(step, length - step * index)) for index in range(shards))


def even_sizes(length: int, shards: int) -> tuple[int, ...]:
    """Lengths that differ by at most one, the longer ones first."""
    return tuple(length // shards + (index < length % shards) for index in range(shards))


def axes_of(sharding: Sharding) -> tuple[int, ...]:
    if len(sharding) == 1:
        return sharding[0].axes
    return tuple([axis for factor in sharding for axis in factor.axes])


def blocks_of(length: int, sharding: Sharding) -> int:
    """The implied leading factor."""
    return length // math.prod([factor.length for factor in sharding]) if length else 1


def is_simple(length: int, sharding: Sharding) -> bool:
    """Whether the dim is one sharded factor, so that each rank holds one range, in rank order."""
    return len(sharding) == 1 and sharding[0].length == length


def simple_sharding(length: int, axes: Sequence[int], grid: Sequence[int]) -> Sharding:
    """The default sharding of a dim by `axes` of a mesh of shape `grid`."""
    sharding: Sharding = ()
    for axis in axes:
        sharding = with_axis(length, sharding, axis, grid)
    return sharding


def shard_index(factor: Factor, grid: Sequence[int], coordinate: Sequence[int]) -> int:
    index = 0
    for axis in factor.axes:
        index = index * grid[axis] + coordinate[axis]
    return index


def sole_places(sharding: Sharding, grid: Sequence[int]) -> set[tuple[int, int]]:
    """The axes along which one place holds the whole dim, each with that place."""
    found = set()
    for factor in sharding:
        places = itertools.compress(itertools.product(*(range(grid[axis]) for axis in factor.axes)), factor.sizes)
        held = map(set, zip(*places, strict=True))
        found |= {(axis, each.pop()) for axis, each in zip(factor.axes, held, strict=False) if len(each) == 1}
    return found


def local_length(length: int, sharding: Sharding, grid: Sequence[int], coordinate: Sequence[int]) -> int:
    for factor in sharding:
        length = length and length // factor.length * factor.sizes[shard_index(factor, grid, coordinate)]
    return length


def spans_of(length: int, sharding: Sharding, grid: Sequence[int], coordinate: Sequence[int]) -> Spans:
    """The ranges of the dim that the rank at `coordinate` holds. Its shard is these, one after another."""
    spans = [(0, blocks_of(length, sharding) if sharding else length)]
    for factor in sharding:
        index = shard_index(factor, grid, coordinate)
        start = sum(factor.sizes[:index])
        stop = start + factor.sizes[index]
        outer = (place * factor.length for span in spans for place in range(*span))
        spans = [(base + start, base + stop) for base in outer]
    return joined(spans)


def joined(spans: Sequence[tuple[int, int]]) -> Spans:
    """Drops empty ranges and joins those that touch."""
    result: list[tuple[int, int]] = []
    for start, stop in spans:
        if result and result[-1][1] == start:
            result[-1] = (result[-1][0], stop)
        elif start < stop:
            result.append((start, stop))
    return tuple(result)


def scaled(factor: Factor, times: int) -> Factor:
    """The factor with a whole factor of `times` folded in."""
    return Factor(factor.length * times, factor.axes, tuple(size * times for size in factor.sizes))


def outer_part(factor: Factor, depth: int, grid: Sequence[int]) -> Factor:
    """The factor as its first `depth` axes alone shard it."""
    run = math.prod(grid[axis] for axis in factor.axes[depth:])
    sizes = tuple(sum(factor.sizes[start : start + run]) for start in range(0, len(factor.sizes), run))
    return Factor(factor.length, factor.axes[:depth], sizes)


def with_axis(length: int, sharding: Sharding, axis: int, grid: Sequence[int]) -> Sharding:
    """Splits every shard once more, by `axis`."""
    last = sharding[-1] if sharding else Factor(length, (), (length,))
    sizes = tuple(size for outer in last.sizes for size in chunk_sizes(outer, grid[axis]))
    return (*sharding[:-1], Factor(last.length, (*last.axes, axis), sizes))


def without_axes(sharding: Sharding, axes: Collection[int], grid: Sequence[int]) -> Sharding:
    """Undoes the sharding by `axes`. An axis that splits their shards has no meaning then, and goes too."""
    if not sharding or not axes:
        return sharding
    kept: list[Factor] = []
    for factor in sharding:
        factor = factor._replace(axes=tuple(axis for axis in factor.axes if grid[axis] > 1 or axis not in axes))
        depth = next((depth for depth, axis in enumerate(factor.axes) if axis in axes), len(factor.axes))
        if depth:
            kept.append(outer_part(factor, depth, grid))
        elif kept:
            kept[-1] = scaled(kept[-1], factor.length)
    return tuple(kept)
