"""The mesh axes that training knows, and what each of them shards."""

from typing import NamedTuple


class Axis(NamedTuple):
    name: str
    shards_batch: bool
    depth: int | None  # its place among the axes of one pipeline stage


# fsdp is deepest so that, where it shards the same dim as tp or ep, its all-gather gives their shard.
_TABLE = (
    Axis("dp", shards_batch=True, depth=0),  # data parallel
    Axis("fsdp", shards_batch=True, depth=4),  # fully sharded data parallel
    Axis("tp", shards_batch=False, depth=3),  # tensor parallel
    Axis("sp", shards_batch=False, depth=2),  # sequence parallel
    Axis("pp", shards_batch=False, depth=None),  # pipeline parallel
    Axis("ep", shards_batch=True, depth=1),  # expert parallel
)

AXES = tuple(axis.name for axis in _TABLE)
STAGE_AXES = tuple(name for _, name in sorted((axis.depth, axis.name) for axis in _TABLE if axis.depth is not None))
BATCH_AXES = tuple(name for name in STAGE_AXES if _TABLE[AXES.index(name)].shards_batch)
