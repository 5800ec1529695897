"""Microbatches, pipeline schedules and traced pipelines."""

from shardwise.pipelining.microbatches import merge_chunks, split_args_kwargs_into_chunks
from shardwise.pipelining.named_schedules import make_schedule
from shardwise.pipelining.pipe import Pipe
from shardwise.pipelining.schedule import Schedule
from shardwise.pipelining.specs import TensorChunkSpec
from shardwise.pipelining.tracing import SplitPoint, pipe_split, pipeline

__all__ = [
    "Pipe",
    "Schedule",
    "SplitPoint",
    "TensorChunkSpec",
    "make_schedule",
    "merge_chunks",
    "pipe_split",
    "pipeline",
    "split_args_kwargs_into_chunks",
]
