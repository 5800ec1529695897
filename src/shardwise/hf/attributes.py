"""What a trainer notes while it computes a loss, such as TRL's metrics.

A step computes the loss for each microbatch, and only on the last stage. The notes must be taken once, on every rank.
"""

import random
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from shardwise import collectives
from shardwise.tensor.dtensor import DTensor
from shardwise.training.microbatching.captured import is_helper
from shardwise.training.microbatching.tables import attributes_of, items_of, refill
from shardwise.training.state import State
from shardwise.trees import equal, map_leaves

_Path = tuple[Any, ...]
_DATA = ("train_dataset", "eval_dataset", "data_collator", "processing_class")
_GENERATORS = (random.Random, np.random.RandomState, np.random.Generator, torch.Generator)
_ABSENT = object()


class Attributes:
    """A trainer's attributes, and the dicts, lists and user's objects in them, as they were when a step began."""

    def __init__(self, trainer: Any) -> None:
        self._tables = {path: (table, table.copy()) for path, table in _tables((), vars(trainer), set())}
        tables = (table.values() if isinstance(table, dict) else table for table, _ in self._tables.values())
        tensors = (each for table in tables for each in table if type(each) is Tensor and not each.requires_grad)
        self._tensors = {id(each): (each, each.clone()) for each in tensors}

    def reset(self) -> None:
        for table, start in self._tables.values():
            refill(table, start)
        for tensor, start in self._tensors.values():
            if not equal(tensor, start):
                tensor.copy_(start)

    def share(self, state: State) -> None:
        """Gives every stage the last one's changes, with plain tensors."""
        if state.pipeline.size == 1:
            return
        changes = dict(self._changes()) if state.pipeline.index == state.last_stage else {}
        changes = {
            path: map_leaves(lambda _, leaf: plain(leaf).cpu() if isinstance(leaf, Tensor) else leaf, change)
            for path, change in changes.items()
        }
        changes = collectives.all_gather_object(changes, group=state.pipeline)[state.last_stage]
        for path, change in changes.items() if state.pipeline.index != state.last_stage else ():
            if path in self._tables:
                table = self._tables[path][0]
                change = map_leaves(lambda _, leaf: leaf.to(state.device) if isinstance(leaf, Tensor) else leaf, change)
                table.update(change) if isinstance(table, dict) else refill(table, change)

    def _changes(self) -> Iterator[tuple[_Path, Any]]:
        for path, (table, start) in self._tables.items():
            if isinstance(table, dict):
                if new := {key: each for key, each in table.items() if self._differs(each, start.get(key, _ABSENT))}:
                    yield path, new
            elif len(table) != len(start) or any(map(self._differs, table, start)):
                yield path, table

    def _differs(self, value: Any, start: Any) -> bool:
        if isinstance(value, _GENERATORS):
            return True
        return value is not start or (id(value) in self._tensors and not equal(*self._tensors[id(value)]))


def plain(tensor: Tensor) -> Tensor:
    return (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).detach()


def _tables(path: _Path, table: Any, seen: set[int]) -> Iterator[tuple[_Path, Any]]:
    seen.add(id(table))
    yield path, table
    for key, value in items_of(table):
        inner = attributes_of(value) if is_helper(value) else value
        if isinstance(inner, dict | list) and id(inner) not in seen and (path or key not in _DATA):
            yield from _tables((*path, key), inner, seen)
