"""What some modules hold at one moment, so that a block can run again as it ran then, and leave no trace."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from shardwise._torch.saving import write_count
from shardwise.tensor.dtensor import DTensor
from shardwise.training.microbatching.captured import LARGEST_ARRAY, LARGEST_TABLE, table_of
from shardwise.training.microbatching.module_state import DEEPEST, GENERATORS, INERT, is_generator, is_state
from shardwise.training.microbatching.tables import contents_of, hold_the_same, items_of, refill

_NOT_STATE = frozenset(vars(nn.Module()))

Access = tuple[Callable[[Any], Any], Callable[[Any, Any], Any]]
_OF_TENSOR: Access = (Tensor.clone, lambda tensor, values: tensor.data.copy_(values))


class Moment:
    """Their attributes, and the tables, generators and tensors in those. It leaves out buffers."""

    def __init__(self, modules: Iterable[nn.Module]) -> None:
        self._tables: dict[int, tuple[Any, Any]] = {}  # with their contents
        self._values: dict[int, tuple[Any, Access, Any]] = {}  # of what is changed in place
        self._writes: dict[int, int] = {}
        for attributes in map(vars, modules):
            self._tables[id(attributes)] = attributes, attributes.copy()
            self._note([attributes[name] for name in attributes.keys() - _NOT_STATE], DEEPEST)

    def _note(self, values: Iterable[Any], depth: int) -> None:
        for value in values:
            if type(value) in INERT or id(value) in self._tables or id(value) in self._values:
                continue
            if type(value) is Tensor or type(value) is DTensor:
                if is_state(value) and (shard := getattr(value, "_local", value)).numel() <= LARGEST_ARRAY:
                    self._values[id(value)] = shard, _OF_TENSOR, shard.clone()
                    self._writes[id(value)] = write_count(shard)
            elif is_generator(value):
                self._values[id(value)] = value, GENERATORS[type(value)], GENERATORS[type(value)][0](value)
            elif depth and (table := table_of(value)) is not None:
                is_data = len(table) > LARGEST_TABLE
                if not isinstance(table, tuple) and (depth == DEEPEST or not is_data):
                    self._tables[id(value)] = table, contents_of(table)
                self._note(() if is_data else [each for _, each in items_of(table)], depth - 1)

    def drop_unwritten(self) -> None:
        """Lets go of the copies of tensors that are still the same. Comparing values would stall a GPU."""
        for key, writes in self._writes.items():
            tensor, _, old = self._values[key]
            if write_count(tensor) == writes and (not tensor.is_cpu or torch.equal(tensor, old)):
                del self._values[key]

    @contextmanager
    def revisited(self) -> Iterator[None]:
        tables = [(table, contents_of(table)) for table, _ in self._tables.values()]
        values = [(each, access, access[0](each)) for each, access, _ in self._values.values()]
        _restore(self._tables.values(), self._values.values())
        try:
            yield
        finally:
            _restore(tables, values)


def _restore(tables: Iterable[tuple[Any, Any]], values: Iterable[tuple[Any, Access, Any]]) -> None:
    for table, content in tables:
        if not hold_the_same(table, content):
            refill(table, content)
    for each, (_, set_state), state in values:
        set_state(each, state)
