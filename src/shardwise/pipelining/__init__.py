"""Microbatches, pipeline schedules and traced pipelines."""

from shardwise.pipelining.recipes import make_schedule
from shardwise.pipelining.schedule import Schedule

__all__ = ["Schedule", "make_schedule"]
