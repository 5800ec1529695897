"""Collectives on plain tensors: along any dim, with unequal shards, in buckets, and with a backward."""

from shardwise.collectives.objects import all_gather_object, barrier, recv, send
from shardwise.collectives.tensors import all_gather, all_reduce, all_to_all, broadcast, permute, reduce_scatter
from shardwise.collectives.work import Work

__all__ = [
    "Work",
    "all_gather",
    "all_gather_object",
    "all_reduce",
    "all_to_all",
    "barrier",
    "broadcast",
    "permute",
    "recv",
    "reduce_scatter",
    "send",
]
