"""Sequence parallelism: attention and batches whose length is sharded."""

from shardwise.sequence.batches import exchange_batch
from shardwise.sequence.context_parallel import attention

__all__ = ["attention", "exchange_batch"]
