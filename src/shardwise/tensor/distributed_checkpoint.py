"""The three methods by which `torch.distributed.checkpoint` saves and loads a tensor of a class that is not its own."""

from typing import Any

import torch
from torch import Tensor

from shardwise.tensor.dtensor import DTensor, implements


@implements
def __create_chunk_list__(tensor: DTensor) -> list[Any]:
    from torch.distributed.checkpoint import ChunkStorageMetadata

    return [ChunkStorageMetadata(start, block.shape) for start, block in _blocks(tensor).items()]


@implements
def __create_write_items__(tensor: DTensor, fqn: str, object: Any) -> list[Any]:
    from torch.distributed.checkpoint.metadata import MetadataIndex, TensorProperties
    from torch.distributed.checkpoint.planner import TensorWriteData, WriteItem, WriteItemType

    properties = TensorProperties(dtype=tensor.dtype, requires_grad=tensor.requires_grad)
    return [
        WriteItem(
            index=MetadataIndex(fqn, chunk.offsets),
            type=WriteItemType.SHARD,
            tensor_data=TensorWriteData(chunk, properties, tensor.shape),
        )
        for chunk in tensor.__create_chunk_list__()
    ]


@implements
def __get_tensor_shard__(tensor: DTensor, index: Any) -> Tensor:
    return _blocks(tensor)[index.offset]


def _blocks(tensor: DTensor) -> dict[torch.Size, Tensor]:
    """Views of the rectangles that make up this rank's shard, by where each starts in the whole tensor."""
    if tensor._layout.partial or tensor._terms is not None or tensor._mirror is not None:
        raise ValueError(
            f"The shards of {tensor} are not blocks of its own memory. Redistribute it to a Shard, and clone it."
        )
    if tensor._layout.outside:
        return {}
    shard = tensor._local.detach()
    if not tensor.numel():  # no rank has a block, but the checkpoint must still list the tensor
        return {torch.Size([0] * tensor.ndim): shard.new_empty(tensor.shape)}
    return {torch.Size(side.start for side in place): shard[own] for place, own in tensor._layout.boxes()}
