"""Stands for `torch.distributed.pipelining.microbatch`."""

from collections.abc import Mapping, Sequence
from typing import Any

from shardwise.pipelining import TensorChunkSpec, merge_chunks
from shardwise.pipelining.microbatches import split_call, tensors_to_split
from shardwise.tensor import Replicate

__all__ = ["TensorChunkSpec", "merge_chunks", "split_args_kwargs_into_chunks"]

_Replicate = Replicate  # PyTorch's only way to keep a tensor whole, though it is private


def split_args_kwargs_into_chunks(
    args: Sequence[Any],
    kwargs: Mapping[str, Any] | None,
    chunks: int,
    args_chunk_spec: Any = None,
    kwargs_chunk_spec: Any = None,
) -> tuple[list[tuple[Any, ...]], list[Any]]:
    """As in `sw.pipelining`, but with fewer samples than `chunks` it makes fewer chunks."""
    to_split = tensors_to_split(args, kwargs, chunks, args_chunk_spec, kwargs_chunk_spec)
    chunks = min([chunks, *(max(tensor.shape[dim], 1) for tensor, dim in to_split.values())])
    return split_call(args, kwargs, to_split, chunks, {})
