"""Which rows of a batch go to which chunk, and taking and joining them, for plain and sharded tensors alike."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from shardwise.tensor.aliasing import viewed
from shardwise.tensor.dtensor import DTensor, wrap
from shardwise.tensor.layout import Layout
from shardwise.tensor.operands import moved, shard_of
from shardwise.tensor.sharding import Spans, axes_of, is_simple, joined, simple_sharding
from shardwise.trees import is_block_mask

Deal = tuple[Spans, ...]
"""For each chunk, the ranges of the whole batch that it holds."""


def deal_rows(shards: Sequence[int], chunks: int) -> Deal:
    """Shares out a batch that ranks hold in `shards` of these lengths. Each is cut where it lies, extra rows first."""
    # Where that would leave the last chunks with no row at all, each shard goes on where the one before it stopped.
    staggered = max(shards) < chunks
    counts = []
    for start, length in zip(itertools.accumulate(shards, initial=0), shards, strict=False):
        first = start if staggered else 0
        counts.append([length // chunks + ((chunk - first) % chunks < length % chunks) for chunk in range(chunks)])
    return _deal(counts)


def deal_of(chunks: Sequence[Tensor], dim: int) -> Deal:
    """Where the rows of `chunks` came from, going by how they are cut."""
    shards = [shard_lengths(chunk, dim) for chunk in chunks]
    if len(set(map(len, shards))) > 1:
        shards = [(chunk.shape[dim],) for chunk in chunks]
    return _deal(list(zip(*shards, strict=True)))


def shard_lengths(tensor: Tensor, dim: int) -> tuple[int, ...]:
    """The lengths of the ranks' shards of `dim`, or its whole length if it is not cut."""
    cut = _simple(tensor._layout, dim).shardings[dim] if isinstance(tensor, DTensor) else ()
    return cut[0].sizes if cut else (tensor.shape[dim],)


def count(rows: Spans) -> int:
    return sum(stop - start for start, stop in rows)


def take(tensor: Tensor, dim: int, deal: Deal) -> list[Tensor]:
    """The chunks of `tensor`. Each rank gives the rows that it holds, as a view if they lie together."""
    if is_block_mask(tensor):
        return [_select_from_mask(tensor, rows) for rows in deal]
    if not isinstance(tensor, DTensor):
        return [_select(tensor, dim, rows) for rows in deal]
    if tensor._mirror is not None:
        tensor._mirror.refresh()
    layout = _simple(tensor._layout, dim)
    source = moved(tensor, layout)
    start, stop = _held(layout, dim)
    return [
        viewed(source, _select(source._local, dim, _within(rows, start, stop)), _chunk_layout(layout, dim, rows))
        for rows in deal
    ]


def join(chunks: Sequence[Tensor], dim: int, deal: Deal) -> Tensor:
    """The inverse of `take`."""
    sharded = [chunk for chunk in chunks if isinstance(chunk, DTensor)]
    if not sharded:
        return _interleave(chunks, dim, deal)
    for chunk in sharded:
        if chunk._mirror is not None:
            chunk._mirror.refresh()
    layout, length = _simple(sharded[0]._layout, dim), sum(map(count, deal))
    cut = simple_sharding(length, axes_of(layout.shardings[dim]), layout.mesh.shape)
    shards = [shard_lengths(chunk, dim) for chunk in chunks]
    if cut and all(len(lengths) == len(cut[0].sizes) for lengths in shards):
        cut = (cut[0]._replace(sizes=tuple(map(sum, zip(*shards, strict=True)))),)
    layout = layout.with_sharding(dim, cut, length)
    local = [shard_of(chunk, _chunk_layout(layout, dim, rows)) for chunk, rows in zip(chunks, deal, strict=True)]
    return wrap(_interleave(local, dim, tuple(_within(rows, *_held(layout, dim)) for rows in deal)), layout)


def _deal(counts: Sequence[Sequence[int]]) -> Deal:
    """The deal in which shard p gives its next `counts[p][c]` rows to chunk c."""
    ranges = list(itertools.pairwise(itertools.accumulate(itertools.chain(*counts), initial=0)))
    chunks = len(counts[0])
    return tuple(joined(ranges[chunk::chunks]) for chunk in range(chunks))


def _simple(layout: Layout, dim: int) -> Layout:
    """`layout`, or if a rank holds several ranges of `dim` there, a like one in which it holds one."""
    length, cut = layout.shape[dim], layout.shardings[dim]
    if not cut or is_simple(length, cut):
        return layout
    return layout.with_sharding(dim, simple_sharding(length, axes_of(cut), layout.mesh.shape))


def _held(layout: Layout, dim: int) -> tuple[int, int]:
    return next(iter(layout.spans()[dim]), (0, 0))


def _within(rows: Spans, start: int, stop: int) -> Spans:
    """Those of `rows` that lie from `start` to `stop`, counted from `start`."""
    clipped = ((max(first, start) - start, min(last, stop) - start) for first, last in rows)
    return tuple((first, last) for first, last in clipped if first < last)


def _chunk_layout(whole: Layout, dim: int, rows: Spans) -> Layout:
    """The layout of `rows` if each stays on the rank that has it in `whole`."""
    cut = whole.shardings[dim]
    if cut:
        shards = itertools.pairwise(itertools.accumulate(cut[0].sizes, initial=0))
        cut = (cut[0]._replace(length=count(rows), sizes=tuple(count(_within(rows, *shard)) for shard in shards)),)
    return whole.with_sharding(dim, cut, count(rows))


def _select(tensor: Tensor, dim: int, rows: Spans) -> Tensor:
    parts = [tensor.narrow(dim, start, stop - start) for start, stop in rows or ((0, 0),)]
    return parts[0] if len(parts) == 1 else torch.cat(parts, dim)


def _select_from_mask(mask: Any, rows: Spans) -> Any:
    """Rows of a BlockMask. Its function goes on seeing each row's number in the whole batch."""
    numbers = torch.cat([torch.arange(start, stop, device=mask.kv_indices.device) for start, stop in rows])
    tables = (mask.kv_num_blocks, mask.kv_indices, mask.full_kv_num_blocks, mask.full_kv_indices)
    return type(mask).from_kv_blocks(
        *(None if table is None else table[numbers] for table in tables),
        BLOCK_SIZE=mask.BLOCK_SIZE,
        mask_mod=lambda row, head, query, key: mask.mask_mod(numbers[row], head, query, key),
        seq_lengths=mask.seq_lengths,
    )


def _interleave(chunks: Sequence[Tensor], dim: int, deal: Deal) -> Tensor:
    parts: list[tuple[int, Tensor]] = []
    for chunk, rows in zip(chunks, deal, strict=True):
        rows = rows or ((0, 0),)  # an empty shard stays in the graph, so that backward is alike on every rank
        lengths = [stop - start for start, stop in rows]
        parts += zip((start for start, _ in rows), chunk.split(lengths, dim), strict=True)
    return torch.cat([part for _, part in sorted(parts, key=lambda pair: pair[0])], dim)
