"""Writing by tensors of positions: scatter, index_add, index_put and the like."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from shardwise.tensor.dispatch import Op, rule
from shardwise.tensor.dtensor import DTensor
from shardwise.tensor.fallback import fallback
from shardwise.tensor.layout import Layout
from shardwise.tensor.operands import finished, lifted, mesh_of, shard_of
from shardwise.tensor.redistribute import connected
from shardwise.tensor.rules.autocast import promoted
from shardwise.tensor.rules.labelled import is_sharded
from shardwise.tensor.rules.lookup import check_range, held_places, matching_dims
from shardwise.tensor.rules.slicing import wrapped_dim
from shardwise.tensor.solver import Labels, Shapes, equation, run, solve
from shardwise.tensor.watching import active_watch

_SMALL = 4096  # elements, whose all-reduce costs no more than any other call


def _scattering(shapes: Shapes, dim: int, whole_slices: bool) -> Labels:
    """For a target, an index and a source, which may be a single number."""
    target, index, source = shapes
    shared = matching_dims([target, None if whole_slices else index, source or None], dim)
    return Labels([shared, (None,) * len(index or ()) if whole_slices else shared, shared if source else ()], [shared])


def _accumulating(shapes: Shapes, dim: int, whole_slices: bool) -> Labels:
    """Each rank adds the entries that it has, which leaves a partial sum."""
    shared = _scattering(shapes, dim, whole_slices).outputs[0]
    entries = (*shared[:dim], "entries", *shared[dim + 1 :])
    return Labels([shared, ("entries",) if whole_slices else entries, entries], [shared], added=[0])


def _accumulates(input: Tensor, dim: int, index: Tensor, source: Any, whole_slices: bool) -> bool:
    """Whether the entries are sharded, and summing the target moves less than gathering them would."""
    if not isinstance(source, Tensor) or not (source.ndim and index.ndim) or input.dtype == torch.bool:
        return False
    own = 0 if whole_slices else dim
    fits = index.shape[own] == source.shape[dim] and (index.ndim == 1 or not whole_slices)
    spread = (is_sharded(source, dim) or is_sharded(index, own)) and not is_sharded(input, dim)
    return fits and spread and input.numel() <= max(source.numel(), _SMALL)


def _written_back(input: Tensor, result: DTensor) -> Tensor:
    watch = active_watch()
    if watch is None or result._layout.mesh._time not in result._layout.partial:
        return input.copy_(result)
    return watch.unnested(lambda: input.copy_(result), result, None)  # or it would gather the entries


@rule(
    "scatter scatter_add scatter_reduce index_add index_copy index_fill index_reduce "
    "T.scatter_ T.scatter_add_ T.scatter_reduce_ T.index_add_ T.index_copy_ T.index_fill_ T.index_reduce_"
)
def scatter(func: Op, input: Tensor, dim: int, index: Tensor, *args: Any, **kwargs: Any) -> Any:
    named = [kwargs.pop(name) for name in ("src", "source", "value") if name in kwargs]
    source, *rest = (*args, *named)
    whole_slices, in_place = func.__name__.startswith("index"), func.__name__.endswith("_")
    source_fits = getattr(source, "ndim", 0) in (0, input.ndim)
    if not input.ndim or not source_fits or not (whole_slices or index.ndim == input.ndim):
        return fallback(func, input, dim, index, source, *rest, **kwargs)
    operands, place = (input, index, source), wrapped_dim(dim, input.ndim)
    if func.__name__.rstrip("_").endswith("_add") and _accumulates(input, place, index, source, whole_slices):
        add = getattr(Tensor, func.__name__.rstrip("_"))
        result = run(
            _accumulating, lambda into, *both: add(into, dim, *both, *rest, **kwargs), operands, place, whole_slices
        )
        return _written_back(input, result) if in_place else result
    plan, shards = solve(_scattering, operands, place, whole_slices)
    if in_place and isinstance(input, DTensor) and plan.inputs[0] is input._layout:
        func(input._local, dim, *shards[1:], *rest, **kwargs)
        return input
    target = shards[0].clone() if in_place else shards[0]
    result = plan.result(func(target, dim, *shards[1:], *rest, **kwargs), shards)
    return input.copy_(result) if in_place else result


@rule("histc")
def histc(func: Op, input: DTensor, bins: int = 100, min: Any = 0, max: Any = 0) -> Any:
    if min == max or input.requires_grad:  # the data decides the bounds; there is no derivative
        return fallback(func, input, bins, min, max)
    return run(equation("... -> _"), lambda shard: func(shard, bins, min, max), (input,))


def without_leading_ones(value: Tensor, ndim: int) -> Tensor:
    """An assigned value may have more dims than its place, if those have length 1."""
    extra = value.ndim - ndim
    return value.view(value.shape[extra:]) if extra > 0 and set(value.shape[:extra]) == {1} else value


def _whole(value: Tensor) -> Tensor:
    return value.full_tensor() if isinstance(value, DTensor) else value


def put_at(input: DTensor, positions: Sequence[Tensor], values: Tensor, accumulate: bool) -> None:
    """Writes at `positions` of the leading dims. All ranks see all positions, and write to those that they hold."""
    layout, count = input._layout, len(positions)
    joint = torch.broadcast_shapes(*(each.shape for each in positions))
    shape = (*joint, *layout.shape[count:])
    wanted = Layout(layout.mesh, shape, ((),) * len(joint) + layout.shardings[count:])
    shard = shard_of(values.expand(shape), wanted)
    if layout.outside:
        input._local.copy_(connected(input._local, [shard]))
        return
    places = [_whole(each).to(input.device).expand(joint) for each in positions]
    if layout.axes(*range(count)):
        here = torch.ones(joint, dtype=torch.bool, device=input.device)
        for dim, ids in enumerate(places):
            ids = torch.where(ids < 0, ids + layout.shape[dim], ids)
            check_range(ids, layout.shape[dim])
            places[dim], held = held_places(ids, layout, dim)
            here &= held
        places, shard = [each[here] for each in places], shard[here.to(shard.device)]
    input._local.index_put_(tuple(places), shard, accumulate)


@rule("index_put index_put_")
def index_put(func: Op, input: Tensor, indices: Sequence[Tensor], values: Tensor, accumulate: bool = False) -> Any:
    if func.__name__ == "index_put":
        input, values = promoted(input, values)
    if not 0 < len(indices) <= input.ndim or any(each.dtype not in (torch.long, torch.int) for each in indices):
        return _put_by_masks(func, input, indices, values, accumulate)
    in_place = func.__name__.endswith("_")
    if in_place and isinstance(input, DTensor) and not input._layout.partial:
        put_at(input, indices, values, accumulate)
        return input
    result = finished(lifted(input, mesh_of([input, *indices, values]))).clone()
    put_at(result, indices, values, accumulate)  # type: ignore[arg-type]
    return input.copy_(result) if in_place else result


def _put_by_masks(func: Op, input: Tensor, indices: Sequence[Tensor], values: Tensor, accumulate: bool) -> Any:
    if accumulate or len(indices) != 1 or indices[0].dtype != torch.bool:
        return fallback(func, input, indices, values, accumulate)
    if not func.__name__.endswith("_"):
        input = lifted(input, mesh_of([input, *indices, values])).clone()
    input[indices[0]] = values
    return input
