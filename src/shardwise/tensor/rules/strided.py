"""`as_strided`, which counts in the storage that one device would have.

Most calls only make windows of the tensor's own elements. Then each stride can be said in steps along the tensor's
dims, which mean the same in a shard, and a sharded dim that the call leaves alone stays sharded.
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from shardwise.errors import ShardwiseError
from shardwise.tensor.dispatch import Op, rule
from shardwise.tensor.dtensor import DTensor
from shardwise.tensor.fallback import fallback
from shardwise.tensor.layout import Layout
from shardwise.tensor.rules.view import frozen, view_in, view_of


@rule("as_strided as_strided_copy")
def as_strided(func: Op, input: Any, size: Any, stride: Any, storage_offset: Any = None) -> Any:
    size, stride = frozen(size), frozen(stride)
    if not isinstance(input, DTensor):
        return func(input, size, stride, frozen(storage_offset))
    windows = _windows(input, size, stride) if storage_offset is None else None
    if windows is None:
        return on_a_copy(func, input, size, stride, storage_offset)
    return windows if func.__name__ == "as_strided" else windows.contiguous().clone()


@rule("as_strided_ as_strided_scatter")
def on_a_copy(func: Op, input: Tensor, /, *args: Any, **kwargs: Any) -> Any:
    """A gathered copy has the one-device strides, but nothing of the storage before it or between its elements."""
    offset = args[3 if "scatter" in func.__name__ else 2 :]
    absolute = any(each is not None for each in (*offset, kwargs.get("storage_offset")))
    if isinstance(input, DTensor) and (absolute or input._layout.dense is not input._layout):
        raise ShardwiseError(
            f"{func.__name__} cannot take a storage_offset, or reach into the gaps of a view, since a DTensor has no "
            "one storage. Slice a .contiguous() tensor to where the window starts, or use unfold or .full_tensor()."
        )
    return fallback(func, input, *args, **kwargs)


def _windows(input: DTensor, size: Sequence[int], stride: Sequence[int]) -> DTensor | None:
    """The view, if all its elements are `input`'s."""
    layout, strides = input._layout, input.stride()
    if len(size) != len(stride) or min(size, default=0) < 1 or min(stride) < 0 or not input.numel():
        return None
    kept: dict[int, int] = {}  # the result's dim for each sharded dim that it takes as it is
    for dim in sorted(set(layout.homes.values())):
        fitting = [new for new, length in enumerate(size) if length == input.shape[dim] and new not in kept.values()]
        fitting = [new for new in fitting if stride[new] == strides[dim] or (size[new] == 1 and new == dim)]
        if fitting:
            kept[dim] = dim if dim in fitting else fitting[0]
    lost = [axis for axis, dim in layout.homes.items() if dim not in kept]
    if not kept and layout.dense is layout:
        return None

    others = sorted((dim for dim in range(input.ndim) if dim not in kept), key=lambda dim: -strides[dim])
    runs = _runs([(input.shape[dim], strides[dim]) for dim in others])
    free = [new for new in range(len(size)) if new not in kept.values()]
    steps = {new: _steps(stride[new] if size[new] > 1 else 0, runs) for new in free}
    reach = [sum(steps[new][run] * (size[new] - 1) for new in free) for run in range(len(runs) + 1)]
    if reach[-1] or any(far >= length for far, (length, _) in zip(reach, runs, strict=False)):
        return None
    if not _is_without_overlap(input.shape, strides):  # autograd would spread a gradient over all that overlap
        return None

    merged: Any = input.permute([*kept, *others])
    shape = [*(input.shape[dim] for dim in kept), *(length for length, _ in runs)]
    shardings = [layout.shardings[dim] for dim in kept]
    merged = view_in(merged, merged._layout.unsharded(lost)) if lost else merged
    merged = view_in(merged.view(shape), Layout(layout.mesh, shape, [*shardings, *[()] * len(runs)], layout.partial))
    shard = merged._local
    own = dict(zip(kept.values(), shard.stride(), strict=False))
    for new in free:
        own[new] = sum(count * each for count, each in zip(steps[new], shard.stride()[len(kept) :], strict=False))
    by_dim = dict(zip(kept.values(), shardings, strict=True))
    target = Layout(layout.mesh, size, [by_dim.get(new, ()) for new in range(len(size))], merged._layout.partial)
    target = target.like(shard.new_empty_strided(size, stride, device="meta"))
    return view_of(merged, shard.as_strided(target.local_shape, [own[new] for new in range(len(size))]), target)


def _runs(dims: Sequence[tuple[int, int]]) -> list[tuple[int, int]]:
    """Joins those of the (length, stride) pairs, largest stride first, that follow each other without a gap."""
    runs: list[tuple[int, int]] = []
    for length, stride in dims:
        if length > 1 and runs and runs[-1][1] == length * stride:
            runs[-1] = runs[-1][0] * length, stride
        elif length > 1:
            runs.append((length, stride))
    return runs


def _steps(distance: int, runs: Sequence[tuple[int, int]]) -> list[int]:
    """How many steps along each run make up `distance`, and then what is left of it."""
    counts = []
    for _, stride in runs:
        count, distance = divmod(distance, stride) if stride else (0, distance)
        counts.append(count)
    return [*counts, distance]


def _is_without_overlap(shape: Sequence[int], strides: Sequence[int]) -> bool:
    dims = sorted((stride, length) for length, stride in zip(shape, strides, strict=True) if length > 1)
    return all(
        stride > sum(inner * (length - 1) for inner, length in dims[:place]) for place, (stride, _) in enumerate(dims)
    )
