"""Microbatches, pipeline schedules and traced pipelines."""

from shardwise.pipelining.pipe import Pipe
from shardwise.pipelining.recipes import make_schedule
from shardwise.pipelining.schedule import Schedule
from shardwise.pipelining.tracing import SplitPoint, pipe_split, pipeline

__all__ = ["Pipe", "Schedule", "SplitPoint", "make_schedule", "pipe_split", "pipeline"]
