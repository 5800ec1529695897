"""Sequences that are cut on their length."""

from shardwise.sequence.batches import exchange_batch
from shardwise.sequence.methods import attention

__all__ = ["attention", "exchange_batch"]
