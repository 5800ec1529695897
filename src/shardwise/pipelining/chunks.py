"""Which samples of a batch go to which chunk, and taking and joining them, for plain and sharded tensors alike."""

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

Assignment = tuple[Spans, ...]
"""For each chunk, the ranges of the whole batch that it holds."""


def assign_samples(shards: Sequence[int], chunks: int) -> Assignment:
    """Shares out a batch that ranks hold in `shards` of these lengths. Each splits in place, extra ones first."""
    return _assignment(split_counts(shards, chunks))


def split_counts(shards: Sequence[int], chunks: int) -> list[list[int]]:
    """How many samples each shard gives to each chunk."""
    # Where the last chunks would get no sample at all, each shard goes on where the one before it stopped.
    staggered = max(shards) < chunks
    counts = []
    for start, length in zip(itertools.accumulate(shards, initial=0), shards, strict=False):
        first = start if staggered else 0
        counts.append([length // chunks + ((chunk - first) % chunks < length % chunks) for chunk in range(chunks)])
    return counts


def assignment_of(chunks: Sequence[Tensor], dim: int) -> Assignment:
    """Where the samples of `chunks` came from, going by how they are sharded."""
    shards = [shard_lengths(chunk, dim) for chunk in chunks]
    if len(set(map(len, shards))) > 1:
        shards = [(chunk.shape[dim],) for chunk in chunks]
    return _assignment(list(zip(*shards, strict=True)))


def shard_lengths(tensor: Tensor, dim: int) -> tuple[int, ...]:
    """The lengths of the ranks' shards of `dim`, or its whole length if it is not sharded."""
    sharding = _simple(tensor._layout, dim).shardings[dim] if isinstance(tensor, DTensor) else ()
    return sharding[0].sizes if sharding else (tensor.shape[dim],)


def count(samples: Spans) -> int:
    return sum(stop - start for start, stop in samples)


def take(tensor: Tensor, dim: int, assignment: Assignment) -> list[Tensor]:
    """The chunks of `tensor`. Each rank gives the samples that it holds, as a view if they lie together."""
    if is_block_mask(tensor):
        return [_select_from_mask(tensor, samples) for samples in assignment]
    if not isinstance(tensor, DTensor):
        return [_select(tensor, dim, samples) for samples in assignment]
    if tensor._mirror is not None:
        tensor._mirror.refresh()
    layout = _simple(tensor._layout, dim)
    source = moved(tensor, layout)
    start, stop = _held(layout, dim)
    return [
        viewed(source, _select(source._local, dim, _within(samples, start, stop)), _chunk_layout(layout, dim, samples))
        for samples in assignment
    ]


def join(chunks: Sequence[Tensor], dim: int, assignment: Assignment) -> Tensor:
    """The inverse of `take`."""
    sharded = [chunk for chunk in chunks if isinstance(chunk, DTensor)]
    if not sharded:
        return _interleave(chunks, dim, assignment)
    for chunk in sharded:
        if chunk._mirror is not None:
            chunk._mirror.refresh()
    layout, length = _simple(sharded[0]._layout, dim), sum(map(count, assignment))
    sharding = simple_sharding(length, axes_of(layout.shardings[dim]), layout.mesh.shape)
    shards = [shard_lengths(chunk, dim) for chunk in chunks]
    if sharding and all(len(lengths) == len(sharding[0].sizes) for lengths in shards):
        sharding = (sharding[0]._replace(sizes=tuple(map(sum, zip(*shards, strict=True)))),)
    layout = layout.with_sharding(dim, sharding, length)
    local = [
        shard_of(chunk, _chunk_layout(layout, dim, samples)) for chunk, samples in zip(chunks, assignment, strict=True)
    ]
    return wrap(_interleave(local, dim, tuple(_within(samples, *_held(layout, dim)) for samples in assignment)), layout)


def _assignment(counts: Sequence[Sequence[int]]) -> Assignment:
    """The assignment in which shard p gives its next `counts[p][c]` samples to chunk c."""
    ranges = list(itertools.pairwise(itertools.accumulate(itertools.chain(*counts), initial=0)))
    chunks = len(counts[0])
    return tuple(joined(ranges[chunk::chunks]) for chunk in range(chunks))


def _simple(layout: Layout, dim: int) -> Layout:
    """`layout`, or if a rank holds several ranges of `dim` there, a like one in which it holds one."""
    length, sharding = layout.shape[dim], layout.shardings[dim]
    if not sharding or is_simple(length, sharding):
        return layout
    return layout.with_sharding(dim, simple_sharding(length, axes_of(sharding), layout.mesh.shape))


def _held(layout: Layout, dim: int) -> tuple[int, int]:
    return next(iter(layout.spans()[dim]), (0, 0))


def _within(samples: Spans, start: int, stop: int) -> Spans:
    """Those of `samples` that lie from `start` to `stop`, counted from `start`."""
    clipped = ((max(first, start) - start, min(last, stop) - start) for first, last in samples)
    return tuple((first, last) for first, last in clipped if first < last)


def _chunk_layout(whole: Layout, dim: int, samples: Spans) -> Layout:
    """The layout of `samples` if each stays on the rank that has it in `whole`."""
    sharding = whole.shardings[dim]
    if sharding:
        shards = itertools.pairwise(itertools.accumulate(sharding[0].sizes, initial=0))
        sharding = (
            sharding[0]._replace(
                length=count(samples), sizes=tuple(count(_within(samples, *shard)) for shard in shards)
            ),
        )
    return whole.with_sharding(dim, sharding, count(samples))


def _select(tensor: Tensor, dim: int, samples: Spans) -> Tensor:
    parts = [tensor.narrow(dim, start, stop - start) for start, stop in samples or ((0, 0),)]
    return parts[0] if len(parts) == 1 else torch.cat(parts, dim)


def _select_from_mask(mask: Any, samples: Spans) -> Any:
    """Rows of a BlockMask. Its function goes on seeing each sample's number in the whole batch."""
    numbers = torch.cat([torch.arange(start, stop, device=mask.kv_indices.device) for start, stop in samples])
    tables = (mask.kv_num_blocks, mask.kv_indices, mask.full_kv_num_blocks, mask.full_kv_indices)
    return type(mask).from_kv_blocks(
        *(None if table is None else table[numbers] for table in tables),
        BLOCK_SIZE=mask.BLOCK_SIZE,
        mask_mod=lambda sample, head, query, key: mask.mask_mod(numbers[sample], head, query, key),
        seq_lengths=mask.seq_lengths,
    )


def _interleave(chunks: Sequence[Tensor], dim: int, assignment: Assignment) -> Tensor:
    parts: list[tuple[int, Tensor]] = []
    for chunk, samples in zip(chunks, assignment, strict=True):
        samples = samples or ((0, 0),)  # an empty shard stays in the graph, so that backward is alike on every rank
        lengths = [stop - start for start, stop in samples]
        parts += zip((start for start, _ in samples), chunk.split(lengths, dim), strict=True)
    return torch.cat([part for _, part in sorted(parts, key=lambda pair: pair[0])], dim)
