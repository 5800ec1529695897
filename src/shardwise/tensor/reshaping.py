"""How shardings pass through reshapes and slices. Everything here is pure.

A reshape keeps the elements' flat order. In that order a sharded factor is a pattern of owners that repeats with some
period, so it survives if some new dim holds whole periods and the owners change only between that dim's steps.
"""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from shardwise.tensor.layout import Layout, contiguous_strides
from shardwise.tensor.sharding import Factor, Sharding, axes_of, blocks_of, local_length, shard_index, with_axis


class _Pattern(NamedTuple):
    dim: int
    period: int
    axes: tuple[int, ...]
    sizes: list[int]  # in elements


def reshape_plan(layout: Layout, shape: Sequence[int]) -> tuple[Layout, Layout]:
    """Where the tensor must be for a local reshape to work, which is `layout` if possible, and where it then is."""
    result = _reshaped(layout, shape)
    if result is not None:
        return layout, result
    grid, strides = layout.mesh.shape, contiguous_strides(shape)
    lost = [pattern for pattern in _patterns(layout) if _home(pattern, layout.shape, shape, strides) is None]
    fewer, result = reshape_plan(layout.unsharded([axis for pattern in lost for axis in pattern.axes]), shape)
    for pattern in lost:  # shard again, between the steps of the new dim, if the old shape can say that
        dim = next((dim for dim, stride in enumerate(strides) if stride < pattern.period), None)
        for axis in pattern.axes:
            if dim is not None and grid[axis] > 1:
                resharded = result.with_sharding(dim, with_axis(shape[dim], result.shardings[dim], axis, grid))
                if (before := _reshaped(resharded, layout.shape)) is not None:
                    fewer, result = before, resharded
    return fewer, result


def _reshaped(layout: Layout, shape: Sequence[int]) -> Layout | None:
    if 0 in shape:  # no element has an owner, so only the shardings of the unchanged leading dims are kept
        same = [tuple(layout.shape[: dim + 1]) == tuple(shape[: dim + 1]) for dim in range(len(shape))]
        return Layout(
            layout.mesh, shape, [layout.shardings[dim] if kept else () for dim, kept in enumerate(same)], layout.partial
        )
    strides = contiguous_strides(shape)
    homes: dict[int, list[_Pattern]] = {}
    for pattern in _patterns(layout):
        dim = _home(pattern, layout.shape, shape, strides)
        if dim is None:
            return None
        homes.setdefault(dim, []).append(pattern)
    shardings: list[Sharding] = [()] * len(shape)
    for dim, patterns in homes.items():
        steps = [*(pattern.period for pattern in patterns[1:]), strides[dim]]
        shardings[dim] = tuple(
            Factor(pattern.period // step, pattern.axes, tuple([size // step for size in pattern.sizes]))
            for pattern, step in zip(patterns, steps, strict=True)
        )
    return Layout(layout.mesh, shape, shardings, layout.partial)


def _patterns(layout: Layout) -> list[_Pattern]:
    found = []
    for dim, sharding in enumerate(layout.shardings):
        step = math.prod(layout.shape[dim + 1 :]) * math.prod([factor.length for factor in sharding]) if sharding else 0
        for factor in sharding:
            period, step = step, step // factor.length
            found.append(_Pattern(dim, period, factor.axes, [size * step for size in factor.sizes]))
    return found


def _home(pattern: _Pattern, old: Sequence[int], new: Sequence[int], strides: Sequence[int]) -> int | None:
    step = math.gcd(*pattern.sizes)
    fitting = [
        dim for dim, stride in enumerate(strides) if not step % stride and not stride * new[dim] % pattern.period
    ]
    ones = [dim for dim in fitting if new[dim] == 1]
    if ones:
        # One rank owns everything, so several dims would do. Dims of length 1 pair up in order, and a spare new one was
        # split off the sharded dim, as a batch of one sample is. Any other choice would make later ops move the data.
        paired = sum(old[dim] == 1 and math.prod(old[dim:]) == pattern.period for dim in range(pattern.dim))
        if paired < len(ones) or old[pattern.dim] == 1:
            return ones[min(paired, len(ones) - 1)]
    return next((dim for dim in reversed(fitting) if new[dim] > 1), None)


def sliced(layout: Layout, dim: int, places: range) -> tuple[Sharding, slice] | None:
    """The sharding of `places` of a dim, and the slice that takes them from this rank's shard, if there is one."""
    length, sharding = layout.shape[dim], layout.shardings[dim]
    grid, coordinate = layout.mesh.shape, layout.coordinate
    if not sharding:
        return (), slice(places.start, places.stop, places.step)
    if len(places) == length:
        return sharding, slice(None)
    if not places:
        axes = axes_of(sharding)
        return (Factor(0, axes, (0,) * math.prod(grid[axis] for axis in axes)),), slice(0, 0)
    start, stop, step = places[0], places[-1] + 1, places.step if len(places) > 1 else 1

    period = length // blocks_of(length, sharding)
    held = local_length(period, sharding, grid, coordinate)
    if step == 1 and not start % period and not stop % period:
        return sharding, slice(start // period * held, stop // period * held)
    block = start // period
    unit = period // sharding[0].length
    start, stop = start - block * period, stop - block * period
    if stop > period or start % unit or stop % unit or (step > 1 and unit > 1):
        return None

    outer, steps = sharding[0], range(start // unit, stop // unit, step)
    edges = [sum(outer.sizes[:index]) for index in range(len(outer.sizes) + 1)]
    before = [len(range(steps.start, min(edge, steps.stop), step)) for edge in edges]
    sizes = tuple(high - low for low, high in itertools.pairwise(before))
    mine = shard_index(outer, grid, coordinate)
    held_unit = local_length(unit, sharding[1:], grid, coordinate)
    first = block * held + max(0, steps.start + before[mine] * step - edges[mine]) * held_unit
    taken = slice(first, first + ((sizes[mine] - 1) * step + 1) * held_unit, step) if sizes[mine] else slice(0, 0)
    return (Factor(len(steps), outer.axes, sizes), *sharding[1:]), taken
