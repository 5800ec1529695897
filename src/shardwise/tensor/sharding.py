"""How one dim is cut. Everything here is a pure function of plain values.

A dim is a product of factors. A whole factor that follows a cut one is folded into it, and a leading whole factor is
left implied, so a `Sharding` lists only the cut factors, outermost first:

    31 rows on 4 ranks                      (31 cut 8,8,8,7)
    9 heads of 64 in groups of 3, 2 ranks   (576 cut 384,192)
    fused q, k and v of 768, 2 ranks        (768 cut 384,384), which a dim of 2304 holds 3 times
    batch and length, both cut, flattened   (B cut)(S cut)
"""

import math
from collections.abc import Collection, Sequence
from typing import NamedTuple


class Factor(NamedTuple):
    length: int
    axes: tuple[int, ...]  # the mesh axes that cut it, each inside the shards of the one before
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


def axes_of(cut: Sharding) -> tuple[int, ...]:
    return tuple(axis for factor in cut for axis in factor.axes)


def blocks_of(length: int, cut: Sharding) -> int:
    """The implied leading factor."""
    return length // math.prod([factor.length for factor in cut]) if length else 1


def is_simple(length: int, cut: Sharding) -> bool:
    """Whether the dim is one cut factor, so that each rank holds one range and the ranges follow the ranks' order."""
    return len(cut) == 1 and cut[0].length == length


def simple_sharding(length: int, axes: Sequence[int], grid: Sequence[int]) -> Sharding:
    """The default cut of a dim by `axes` of a mesh of shape `grid`."""
    cut: Sharding = ()
    for axis in axes:
        cut = with_axis(length, cut, axis, grid)
    return cut


def shard_index(factor: Factor, grid: Sequence[int], coordinate: Sequence[int]) -> int:
    index = 0
    for axis in factor.axes:
        index = index * grid[axis] + coordinate[axis]
    return index


def local_length(length: int, cut: Sharding, grid: Sequence[int], coordinate: Sequence[int]) -> int:
    for factor in cut:
        length = length and length // factor.length * factor.sizes[shard_index(factor, grid, coordinate)]
    return length


def spans_of(length: int, cut: Sharding, grid: Sequence[int], coordinate: Sequence[int]) -> Spans:
    """The ranges of the dim that the rank at `coordinate` holds. Its shard is these, one after another."""
    spans = [(0, blocks_of(length, cut) if cut else length)]
    for factor in cut:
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
    """The factor as its first `depth` axes alone cut it."""
    run = math.prod(grid[axis] for axis in factor.axes[depth:])
    sizes = tuple(sum(factor.sizes[start : start + run]) for start in range(0, len(factor.sizes), run))
    return Factor(factor.length, factor.axes[:depth], sizes)


def with_axis(length: int, cut: Sharding, axis: int, grid: Sequence[int]) -> Sharding:
    """Cuts every shard once more, by `axis`."""
    last = cut[-1] if cut else Factor(length, (), (length,))
    sizes = tuple(size for outer in last.sizes for size in chunk_sizes(outer, grid[axis]))
    return (*cut[:-1], Factor(last.length, (*last.axes, axis), sizes))


def without_axes(cut: Sharding, axes: Collection[int], grid: Sequence[int]) -> Sharding:
    """Undoes the cuts by `axes`. An axis that cuts inside their shards has no meaning then, and goes too."""
    kept: list[Factor] = []
    for factor in cut:
        factor = factor._replace(axes=tuple(axis for axis in factor.axes if grid[axis] > 1 or axis not in axes))
        depth = next((depth for depth, axis in enumerate(factor.axes) if axis in axes), len(factor.axes))
        if depth:
            kept.append(outer_part(factor, depth, grid))
        elif kept:
            kept[-1] = scaled(kept[-1], factor.length)
    return tuple(kept)
