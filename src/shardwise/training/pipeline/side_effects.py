"""What a block does besides returning a value, so that a stage which skips the block can do it too.

A block may set attributes of modules, fill the lists, dicts and objects that it is passed, or have its router logits
and hidden states recorded by hooks. All of these are edits of containers, which every stage finds by the same paths.
"""

import operator
import pickle
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from torch import Tensor, nn

from shardwise.training.microbatching.captured import LARGEST_TABLE, table_of
from shardwise.training.microbatching.module_state import DEEPEST, INERT, STRUCTURE
from shardwise.training.microbatching.tables import MAPPINGS, Snapshot, contents_of, edit, edits_of, items_of, refill
from shardwise.training.models.blocks import Block
from shardwise.training.models.signature import is_cache, recorded_outputs
from shardwise.training.pipeline.stubs import pack
from shardwise.trees import Path

_NOT_STATE = frozenset(vars(nn.Module())).union(STRUCTURE) - {"_buffers"}


class Edit(NamedTuple):
    path: Path  # of the container
    key: Any  # in a list, the place from which `value` replaces all items
    value: Any


class Containers:
    """The lists, dicts and objects within reach, by path. A key-value cache is left to `caches.py`."""

    def __init__(self, modules: Mapping[str, Any], args: Iterable[Any], kwargs: Mapping[str, Any]) -> None:
        self.objects: dict[Path, Any] = {}
        self.tables: dict[Path, Any] = {}  # of an object, its attributes
        self.caches: list[Any] = []
        self.paths: dict[int, Path] = {}  # by id
        self._before: dict[Path, Any] = {}
        self._snapshot: Snapshot
        for name, module in modules.items():
            self._add((name,), module, vars(module))
            for key, value in vars(module).items():
                if key not in _NOT_STATE:
                    self._explore_state((name, key), value)
        self._explore((), (recorded_outputs(), *args, *kwargs.values()))

    def _add(self, path: Path, value: Any, table: Any) -> None:
        self.objects[path], self.paths[id(value)] = value, path
        if table is not None:
            self.tables[path] = table

    def _explore_state(self, path: Path, value: Any) -> None:
        """Only what a step sets back before each forward, which leaves out data and the objects of libraries."""
        table = None if type(value) in INERT else table_of(value)
        if table is not None and id(value) not in self.paths and (len(path) == 2 or len(table) <= LARGEST_TABLE):
            if not isinstance(value, tuple):
                self._add(path, value, table)
            for key, child in items_of(table) if len(path) <= DEEPEST else ():
                self._explore_state((*path, key), child)

    def _explore(self, path: Path, value: Any) -> None:
        if type(value) in INERT or isinstance(value, Tensor) or callable(value) or id(value) in self.paths:
            return
        if (table := table_of(value)) is None:
            table = getattr(value, "__dict__", None)
        if is_cache(value):
            self._add(path, value, None)
            self.caches.append(value)
        elif table is not None:
            if not isinstance(value, tuple):
                self._add(path, value, table)
            for key, child in items_of(table):
                self._explore((*path, key), child)

    def remember(self) -> None:
        self._before = {path: contents_of(table) for path, table in self.tables.items()}
        self._snapshot = Snapshot(self.tables.values())

    def edits(self) -> list[Edit]:
        """Since `remember`. One that cannot be pickled is left out, and a dry run refuses a use of its tensors."""
        found = []
        for path, table in () if self._snapshot.is_current() else self.tables.items():
            for key, value in _differences(self._before[path], table):
                with suppress(pickle.PicklingError, TypeError, AttributeError):
                    pack(value, known=self.paths)
                    found.append(Edit(path, key, value))
        return found

    def apply(self, edits: Iterable[Edit]) -> None:
        for path, key, value in edits:
            table = self.tables[path]
            if isinstance(table, list):
                table[key:] = value
            elif isinstance(table, MAPPINGS):
                edit(table, key, value)
            else:
                refill(table, value)


def _differences(before: Any, table: Any) -> list[tuple[Any, Any]]:
    if isinstance(table, MAPPINGS):
        return list(edits_of(before, table).items())
    if isinstance(table, set):
        return [] if table == before else [(0, [*table])]
    same = [*map(operator.is_, before, table), False].index(False)
    return (
        []
        if same == len(before) == len(table)
        else [(same, table[same:]) if isinstance(table, list) else (0, [*table])]
    )


def modules_in_reach(modules: Mapping[str, Any], blocks: Iterable[Block]) -> dict[str, dict[str, Any]]:
    """For each block, the modules that it may well write to: its own, and those outside all blocks."""
    members = {block.name: set(map(id, block.module.modules())) for block in blocks}
    inside = set().union(*members.values())
    return {
        block: {name: each for name, each in modules.items() if id(each) in own or id(each) not in inside}
        for block, own in members.items()
    }
