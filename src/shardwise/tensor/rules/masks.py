"""Boolean masks. Each rank selects from its own shard, and the ranks share only how many elements they found."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardwise.errors import ShardwiseError
from shardwise.tensor.dispatch import Op, rule
from shardwise.tensor.dtensor import DTensor, wrap
from shardwise.tensor.layout import Layout
from shardwise.tensor.operands import finished, lifted, mesh_of, moved, shard_of
from shardwise.tensor.rules.labelled import through_copy
from shardwise.tensor.rules.scatter import without_leading_ones
from shardwise.tensor.rules.slicing import simply_sharded
from shardwise.tensor.sharding import Factor, is_simple
from shardwise.tensor.watching import active_watch


class _Selection(NamedTuple):
    flat: DTensor  # the input, with the mask's dims as one
    places: Tensor  # where the mask is true, in this rank's shard of that dim
    layout: Layout  # of the selected elements


def check_mask(input: Tensor, dim: int, mask: Tensor) -> None:
    if input.shape[dim : dim + mask.ndim] != mask.shape:
        raise IndexError(f"A mask of shape {list(mask.shape)} does not fit {list(input.shape)} from dim {dim} on.")


def _selection(input: Tensor, dim: int, mask: Tensor) -> _Selection:
    check_mask(input, dim, mask)
    mesh = mesh_of([input, mask])
    if mesh._coordinate is None:
        raise ShardwiseError("A mask's result has a size that only the ranks of the mesh know. Check get_coordinate().")
    flat: Any = lifted(input, mesh).flatten(dim, dim + mask.ndim - 1)
    flags: Any = lifted(mask, mesh).flatten()
    layout = flat._layout
    if not layout.homes and not layout.partial:
        layout = layout.with_sharding(dim, flags._layout.shardings[0])
    if layout.shardings[dim] and not is_simple(layout.shape[dim], layout.shardings[dim]):
        layout = simply_sharded(layout, dim)
    sharding = layout.shardings[dim]
    places = shard_of(flags, Layout(mesh, flags.shape, [sharding])).nonzero().flatten()
    total = len(places)
    if sharding:
        sizes = _found_over_time(flags, sharding[0]) or tuple(
            map(int, mesh._group(sharding[0].axes).exchange(b"%d" % total, "sizes", repr(layout)))
        )
        total = sum(sizes)
        sharding = (Factor(total, sharding[0].axes, sizes),)
    return _Selection(moved(flat, layout), places, layout.with_sharding(dim, sharding, total))


def _found_over_time(flags: DTensor, factor: Factor) -> tuple[int, ...] | None:
    """Other microbatches cannot be asked how many elements they select, but a mask from the batch tells."""
    watch = active_watch()
    whole = watch.known(flags) if watch is not None and flags._layout.mesh._time in factor.axes else None
    if whole is None:
        return None
    whole = whole.full_tensor() if isinstance(whole, DTensor) else whole
    return tuple(torch.stack([each.sum() for each in whole.split(factor.sizes)]).tolist())


def masked(input: Tensor, dim: int, mask: Tensor) -> DTensor:
    """`input[..., mask]`, with the mask starting at `dim`."""
    flat, places, layout = _selection(input, dim, mask)
    return wrap(flat._local.index_select(dim, places), layout)


def _replaced(selection: _Selection, dim: int, values: Tensor) -> DTensor:
    flat, places, layout = selection
    return wrap(flat._local.index_copy(dim, places, shard_of(values, layout)), flat._layout.with_partial(()))


def put_masked(input: DTensor, dim: int, mask: Tensor, values: Tensor) -> None:
    """`input[..., mask] = values`."""
    selection = _selection(finished(input), dim, mask)
    shape = selection.layout.shape
    values = without_leading_ones(values, len(shape)).expand(shape)
    input.copy_(_replaced(selection, dim, values).view(input.shape))


def _with_mask(input: Tensor, mask: Tensor) -> tuple[Tensor, ...]:
    if mask.dtype != torch.bool:
        raise RuntimeError(f"The mask must be boolean, not {mask.dtype}.")
    return torch.broadcast_tensors(input, mask)


@rule("masked_select")
def masked_select(func: Op, input: Tensor, mask: Tensor) -> DTensor:
    input, mask = _with_mask(input, mask)
    return masked(input.flatten(), 0, mask.flatten())


@rule("masked_scatter")
def masked_scatter(func: Op, input: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    input, mask = _with_mask(finished(lifted(input, mesh_of([input, mask, source]))), mask)
    selection = _selection(input.flatten(), 0, mask.flatten())
    (count,) = selection.layout.shape
    if source.numel() < count:
        raise RuntimeError(f"The mask selects {count} elements, but the source has only {source.numel()}.")
    return _replaced(selection, 0, source.flatten()[:count]).view(input.shape)


rule("T.masked_scatter_")(through_copy)


@rule("nonzero argwhere")
def nonzero(func: Op, input: DTensor, *, as_tuple: bool = False) -> Any:
    flags = (input != 0).flatten()
    flat, places, found = _selection(flags, 0, flags)
    positions = flat._layout.positions(0, places.device)[places]
    columns = []
    for length in reversed(input.shape or (1,)):
        columns.append(positions % length)
        positions = positions // length
    columns.reverse()
    if as_tuple:
        return tuple(wrap(column, found) for column in columns)
    table = torch.stack(columns, 1)[:, : input.ndim]
    return wrap(table, Layout(found.mesh, (*found.shape, input.ndim), (*found.shardings, ())))
