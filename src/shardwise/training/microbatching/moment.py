"""What some modules hold at one moment, so that a block can run again as it ran then, and leave no trace."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from shardwise._torch.saving import write_count
from shardwise.runtime.rank_state import same_state
from shardwise.tensor.dtensor import DTensor, wrap
from shardwise.training.microbatching.captured import LARGEST_ARRAY, LARGEST_TABLE, table_of
from shardwise.training.microbatching.module_state import (
    DEEPEST,
    INERT,
    generator_state,
    is_generator,
    is_state,
    set_generator_state,
)
from shardwise.training.microbatching.tables import contents_of, hold_the_same, items_of, refill

_NOT_STATE = frozenset(vars(nn.Module()))
_HOOKS = [name for name in _NOT_STATE if name.startswith("_forward_")]  # a model may remove them before backward


class Moment:
    """Their hooks, their attributes, and the tables, generators and tensors in those. It leaves out buffers.

    It keeps no graph, since a graph may hold the last step's moment, which would hold the one before.
    """

    def __init__(self, modules: Iterable[nn.Module]) -> None:
        self._tables: dict[int, tuple[Any, Any]] = {}  # with their contents
        self._states: dict[int, tuple[Any, Any]] = {}  # of the shards and generators, which are changed in place
        self._writes: dict[int, int] = {}  # of those shards
        self._detached: dict[int, Tensor] = {}  # by the id of the tensor in a graph that each stands for
        self._hooks: list[tuple[Any, Any]] = []
        for attributes in map(vars, modules):
            self._tables[id(attributes)] = attributes, _contents_with(self._without_graph, attributes)
            self._hooks += [(hooks, contents_of(hooks)) for hooks in map(attributes.get, _HOOKS) if hooks]
            self._note([attributes[name] for name in attributes.keys() - _NOT_STATE], DEEPEST)

    def _note(self, values: Iterable[Any], depth: int) -> None:
        for value in values:
            if type(value) in INERT or id(value) in self._tables or id(value) in self._states:
                continue
            if isinstance(value, Tensor):
                shard = _shard_of(value)
                if shard is not None and shard.numel() <= LARGEST_ARRAY and (shard.grad_fn or is_state(value)):
                    shard = shard.detach() if shard.grad_fn else shard
                    self._states[id(value)], self._writes[id(value)] = (shard, _state_of(shard)), write_count(shard)
            elif is_generator(value):
                self._states[id(value)] = value, _state_of(value)
            elif depth and (table := table_of(value)) is not None:
                is_data = len(table) > LARGEST_TABLE
                if not isinstance(table, tuple) and (depth == DEEPEST or not is_data):
                    contents = contents_of(table) if is_data else _contents_with(self._without_graph, table)
                    self._tables[id(value)] = table, contents
                self._note(() if is_data else [each for _, each in items_of(table)], depth - 1)

    def _without_graph(self, tensor: Tensor) -> Tensor:
        if (shard := _shard_of(tensor)) is None or shard.grad_fn is None:
            return tensor
        return self._detached.setdefault(id(tensor), _with_shard(tensor, shard.detach().requires_grad_()))

    def end_first_run(self) -> None:
        """Lets go of hooks that fire only once, and of the copies of what is still the same.

        Comparing values would stall a GPU.
        """
        for hooks, old in self._hooks:
            self._tables[id(hooks)] = hooks, {key: old[key] for key in old if key in hooks}
        for key, (each, old) in list(self._states.items()):
            if key in self._writes:
                untouched = write_count(each) == self._writes[key] and each.shape == old[1].shape
                same = untouched and (not each.is_cpu or torch.equal(each, old[1]))
            else:
                same = same_state(each if type(each) is np.ndarray else _state_of(each), old)
            if same:
                del self._states[key]

    @contextmanager
    def revisited(self) -> Iterator[None]:
        tables = [(table, contents_of(table)) for table, _ in self._tables.values()]
        states = [(each, _state_of(each)) for each, _ in self._states.values()]
        try:
            _set_states(self._states.values())
            # The block may write to these, which a leaf would refuse.
            copies = {id(each): _with_shard(each, _shard_of(each).clone()) for each in self._detached.values()}
            _set_tables(
                (table, _contents_with(lambda each: copies.get(id(each), each), contents) if copies else contents)
                for table, contents in self._tables.values()
            )
            yield
        finally:
            _set_tables(tables)
            _set_states(states)


def _shard_of(tensor: Tensor) -> Any:
    """None for a tensor that is more than its dense shard, as a parameter, lazy logits or a mirror is."""
    shard = vars(tensor).get("_local") if type(tensor) is DTensor and tensor._mirror is None else tensor
    return shard if type(shard) is Tensor and shard.layout is torch.strided else None


def _with_shard(tensor: Tensor, shard: Tensor) -> Tensor:
    return wrap(shard, tensor._layout) if type(tensor) is DTensor else shard


def _contents_with(function: Callable[[Tensor], Tensor], table: Any) -> Any:
    """With `function` applied to the tensors, also to those in tuples."""
    contents = contents_of(table)
    for key, value in items_of(contents):
        if type(value) in INERT:
            continue
        if isinstance(value, Tensor):
            contents[key] = function(value)
        elif type(value) is tuple and not hold_the_same(items := _contents_with(function, value), value):
            contents[key] = tuple(items)
    return contents


def _state_of(value: Any) -> Any:
    """That of a tensor includes its memory, which a resize or an assignment to `.data` may exchange."""
    return (value.data, value.clone()) if type(value) is Tensor else generator_state(value)


def _set_states(states: Iterable[tuple[Any, Any]]) -> None:
    for value, state in states:
        if type(value) is Tensor:
            value.data = state[0].copy_(state[1])
        else:
            set_generator_state(value, state)


def _set_tables(tables: Iterable[tuple[Any, Any]]) -> None:
    for table, contents in tables:
        if not hold_the_same(table, contents):
            refill(table, contents)
