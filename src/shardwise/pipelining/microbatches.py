"""Splits a call's arguments into microbatches, and merges the results."""

import operator
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from torch import Tensor

from shardwise import trees
from shardwise.pipelining import chunks as chunking
from shardwise.pipelining.chunks import Assignment
from shardwise.pipelining.specs import MismatchError, dims_by_path
from shardwise.trees import Path

# The attribute by which a chunk of a sharded batch knows its dim, its place among the chunks and the assignment.
_ORIGIN = "_shardwise_chunk_of"


def split_args_kwargs_into_chunks(
    args: Sequence[Any],
    kwargs: Mapping[str, Any] | None,
    chunks: int,
    args_chunk_spec: Any = None,
    kwargs_chunk_spec: Any = None,
) -> tuple[list[tuple[Any, ...]], list[Any]]:
    """Each chunk's positional arguments, and each chunk's keyword arguments.

    Tensors are split on dim 0 or their spec's dim, with the extra samples first. Everything else goes to every chunk. A
    sharded tensor is split where it lies, and all tensors of its length then get the same samples as it does.
    """
    to_split = tensors_to_split(args, kwargs, chunks, args_chunk_spec, kwargs_chunk_spec)
    return split_call(args, kwargs, to_split, chunks, {})


def tensors_to_split(
    args: Sequence[Any], kwargs: Mapping[str, Any] | None, chunks: int, args_chunk_spec: Any, kwargs_chunk_spec: Any
) -> dict[Path, tuple[Tensor, int]]:
    """Checks a call and its specs, and gives each tensor that is to be split, with the dim."""
    kwargs = {} if kwargs is None else kwargs
    if not isinstance(args, tuple | list):
        raise TypeError(f"args is a tuple of arguments, as in (x,), not {type(args).__name__}.")
    if not trees.is_keyed(kwargs):
        raise TypeError(f"kwargs is a mapping or None, not {type(kwargs).__name__}.")
    if not hasattr(chunks, "__index__") or operator.index(chunks) < 1:
        raise ValueError(f"chunks must be a positive integer, not {chunks!r}.")
    if isinstance(args_chunk_spec, tuple | list) and len(args_chunk_spec) != len(args):
        raise MismatchError(
            f"There are {len(args)} positional arguments, but {len(args_chunk_spec)} chunk specs. Give one for each."
        )
    call = {"args": tuple(args), "kwargs": kwargs}
    to_split: dict[Path, tuple[Tensor, int]] = {}
    for name, spec in (("args", args_chunk_spec), ("kwargs", kwargs_chunk_spec)):
        dims = dims_by_path(call[name], spec, name)
        for path, leaf in trees.leaves(call[name]).items():
            if (dim := dims[path]) is not None:
                to_split[name, *path] = leaf, dim
    return to_split


def split_call(
    args: Sequence[Any],
    kwargs: Mapping[str, Any] | None,
    to_split: dict[Path, tuple[Tensor, int]],
    chunks: int,
    known: dict[int, Assignment],
) -> tuple[list[tuple[Any, ...]], list[Any]]:
    """`known` has the assignments, by length, of the batch's tensors that were split earlier. It gains the new ones."""
    for (name, *path), (leaf, dim) in to_split.items():
        if leaf.shape[dim] < chunks:
            raise ValueError(
                f"{trees.spell(str(name), tuple(path))} has {leaf.shape[dim]} samples along dim {dim}, too few for "
                f"{chunks} chunks. Use fewer chunks, or give it the spec sw.Replicate() if every chunk needs all of it."
            )
    call = {"args": tuple(args), "kwargs": {} if kwargs is None else kwargs}
    split = dict(zip(to_split, _split_alike(list(to_split.values()), chunks, known), strict=True))
    calls = [_chunk_of(call, split, index) for index in range(chunks)]
    return [each["args"] for each in calls], [each["kwargs"] for each in calls]


def merge_chunks(chunks: Iterable[Any], chunk_spec: Any = None) -> Any:
    """Joins the chunks' tensors on dim 0 or their spec's dim, in the first chunk's structure.

    Whatever is not joined must be the same in every chunk. The samples of a sharded batch return to their first order.
    """
    return merge_as_split(list(chunks), chunk_spec, {})


def merge_as_split(chunks: list[Any], chunk_spec: Any, known: dict[int, Assignment]) -> Any:
    """`merge_chunks` for the results of a batch that was split by the `known` assignments."""
    if not chunks:
        return []
    columns = _columns(chunks)
    if not any(isinstance(column[0], Tensor) for column in columns.values()):
        chunk_spec = None
    dims = dims_by_path(chunks[0], chunk_spec, "chunks[0]")
    to_join: dict[Path, tuple[list[Tensor], int]] = {}
    for path, column in columns.items():
        dim = dims[path] if isinstance(column[0], Tensor) else None
        _check_column(column, dim, path)
        if dim is not None:
            to_join[path] = column, dim
    merged = dict(zip(to_join, _join_alike(list(to_join.values()), known), strict=True))
    return trees.map_leaves(merged.get, chunks[0])


def _chunk_of(call: Any, split: dict[Path, list[Tensor]], index: int) -> Any:
    return trees.map_leaves(lambda path, leaf: split[path][index] if path in split else leaf, call)


def _split_alike(tensors: list[tuple[Tensor, int]], chunks: int, known: dict[int, Assignment]) -> list[list[Tensor]]:
    """The chunks of each tensor. Among those of one length, the first whose samples are sharded decides for all."""
    sharded = dict(known)
    for tensor, dim in tensors:
        shards = chunking.shard_lengths(tensor, dim)
        if len(shards) > 1 and tensor.shape[dim] not in sharded:
            sharded[tensor.shape[dim]] = chunking.assign_samples(shards, chunks)
    results = []
    for tensor, dim in tensors:
        assignment = sharded.get(tensor.shape[dim])
        known[tensor.shape[dim]] = assignment or chunking.assign_samples([tensor.shape[dim]], chunks)
        results.append(chunking.take(tensor, dim, known[tensor.shape[dim]]))
        if assignment:
            for index, chunk in enumerate(results[-1]):
                setattr(chunk, _ORIGIN, (dim, index, assignment))
    return results


def _join_alike(columns: list[tuple[list[Tensor], int]], known: dict[int, Assignment]) -> list[Tensor]:
    """Joins each column of chunks. One that cannot tell where its samples came from follows another of its lengths."""
    remembered = [_remembered_assignment(column, dim) for column, dim in columns]
    sharded = [
        chunking.assignment_of(column, dim)
        for column, dim in columns
        if len(chunking.shard_lengths(column[0], dim)) > 1
    ]
    by_lengths: dict[tuple[int, ...], Assignment] = {}
    for assignment in filter(None, [*remembered, *known.values(), *sharded]):
        by_lengths.setdefault(tuple(map(chunking.count, assignment)), assignment)
    return [
        chunking.join(column, dim, own or by_lengths.get(_lengths(column, dim)) or chunking.assignment_of(column, dim))
        for (column, dim), own in zip(columns, remembered, strict=True)
    ]


def _lengths(column: list[Tensor], dim: int) -> tuple[int, ...]:
    return tuple(chunk.shape[dim] for chunk in column)


def _remembered_assignment(column: list[Tensor], dim: int) -> Assignment | None:
    """The assignment that made `column`, if it is all the chunks of one split, in order."""
    _, _, assignment = getattr(column[0], _ORIGIN, (None, None, ()))
    origins = [getattr(chunk, _ORIGIN, None) for chunk in column]
    return assignment if origins == [(dim, index, assignment) for index in range(len(assignment))] else None


def _columns(chunks: list[Any]) -> dict[Path, list[Any]]:
    """For each leaf of the first chunk, that leaf of every chunk."""
    columns: dict[Path, list[Any]] = {path: [] for path in trees.leaves(chunks[0])}
    for index, chunk in enumerate(chunks):
        leaves = trees.leaves(chunk)
        if leaves.keys() != columns.keys():
            first, other = ([trees.spell("chunk", path) for path in paths] for paths in (columns, leaves))
            raise MismatchError(f"Chunk 0 holds {first}, but chunk {index} holds {other}. Give them one structure.")
        for path, leaf in leaves.items():
            columns[path].append(leaf)
    return columns


def _check_column(column: list[Any], dim: int | None, path: Path) -> None:
    first = column[0]
    for index, leaf in enumerate(column):
        if dim is None:
            fits = trees.equal(first, leaf)
            rule = "What is not joined must be equal. To keep each chunk's value, make it a tensor with a dim to join."
        else:
            fits = isinstance(leaf, Tensor) and leaf.ndim == first.ndim
            fits = fits and all(leaf.shape[other] == first.shape[other] for other in range(leaf.ndim) if other != dim)
            rule = f"Tensors that are joined on dim {dim} must agree on the other dims. Pad them, or change the spec."
        if not fits:
            raise MismatchError(
                f"{trees.spell('chunks[0]', path)} is {_show(first)}, but {trees.spell(f'chunks[{index}]', path)} is "
                f"{_show(leaf)}, which differs. {rule}"
            )


def _show(leaf: Any) -> str:
    return f"a tensor of shape {list(leaf.shape)}" if isinstance(leaf, Tensor) and leaf.ndim else repr(leaf)
