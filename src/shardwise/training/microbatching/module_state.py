"""Starts every forward of a step from the same buffers and attributes, as if it were the only one.

A moving average, a counter or a power iteration thus advances once in a step. Forwards work on copies of the modules'
plain tensors, so a step that fails or runs again leaves no trace.
"""

import copy
import itertools
import operator
import random
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from shardwise._torch.saving import write_count
from shardwise._torch.tensors import without_interception
from shardwise._torch.touching import is_untouched, sealed_clone
from shardwise.runtime.rank_state import same_state
from shardwise.tensor.dtensor import DTensor, wrap
from shardwise.training.microbatching.captured import LARGEST_ARRAY, LARGEST_TABLE, Captured, is_helper, table_of
from shardwise.training.microbatching.forward import own
from shardwise.training.microbatching.tables import (
    CONTAINERS,
    MAPPINGS,
    Deleted,
    Order,
    Snapshot,
    contents_of,
    edit,
    edits_of,
    hold_the_same,
    items_of,
    refill,
)

Slot = tuple[str, str, Any]
"""A module's name, that of its table ("" for its attributes), and a key there or `Content`."""

Changes = dict[Slot, Any]

PRIVATE = "~"  # begins the names of what `loss_fn` has captured, which is each rank's own
DEEPEST = 3  # levels of containers and helper objects in a module

# A module that sets hooks or adds modules in its first forward also notes that it has, so these go with its attributes.
STRUCTURE = ("_modules", "_forward_hooks", "_forward_pre_hooks")
_MODULE_ATTRIBUTES = frozenset(vars(nn.Module())) - {"_buffers", *STRUCTURE}
_FACTS = ("dtype", "shape", "device")
_GENERATORS: dict[type, tuple[Callable[[Any], Any], Callable[[Any, Any], Any]]] = {
    random.Random: (random.Random.getstate, random.Random.setstate),
    np.random.RandomState: (np.random.RandomState.get_state, np.random.RandomState.set_state),
    np.random.Generator: (
        lambda each: each.bit_generator.state,
        lambda each, to: setattr(each.bit_generator, "state", to),
    ),
    torch.Generator: (torch.Generator.get_state, torch.Generator.set_state),
    np.ndarray: (np.copy, np.copyto),
}
INERT = frozenset([int, float, bool, str, type(None)])
LARGEST_BLIND_COPY = 1 << 20  # bytes; on a GPU, copying this much anew costs less than asking whether it has changed


class Content:
    """Stands for a key whose value is all of a list, a set or a deque."""


class Undone:
    """Stands for the value of a slot that an earlier stage has changed, and a later one has changed back."""


class ModuleState:
    """Making one puts the copies in place, and `finish` the originals."""

    def __init__(
        self, modules: Mapping[str, nn.Module], loss_fn: Any = None, on_mesh: Callable[[nn.Module], Any] = bool
    ) -> None:
        self._tables: dict[tuple[str, str], Any] = {}
        self._tensors: dict[int, _Copy] = {}  # by the original's id
        self._generators: list[tuple[Any, Any]] = []
        self._owned: dict[Slot, tuple[Any, Any]] = {}  # those of them that modules hold, by place
        self._fixed: list[list[Any]] = []  # tensors in tuples, with their first values and their last
        self._holders: dict[int, tuple[str, str]] = {}  # the first place in which each table was found
        self.aliased: set[tuple[str, str]] = set()  # the places of tables that the whole model has too
        self._captured = Captured(loss_fn, tuple(_GENERATORS))
        hooks = (hook for each in modules.values() for table in STRUCTURE[1:] for hook in vars(each)[table].values())
        self.hooked = {f"{PRIVATE}hooked": self._captured.shared_with(hooks)}  # like a module, by name
        for name, module in (*modules.items(), *self._captured_modules(modules, on_mesh), *self.hooked.items()):
            attributes = self._tables[name, ""] = vars(module)
            self._note((name, ""), attributes, sorted(attributes.keys() - _MODULE_ATTRIBUTES), DEEPEST)
        variables = self._tables[PRIVATE, ""] = self._captured.table
        self._note((PRIVATE, ""), variables, variables, DEEPEST)
        self._originals = {place: contents_of(table) for place, table in self._tables.items()}
        self._ended: list[tuple[Any, Any]] = self._generators.copy()
        for each in self._tensors.values():
            self._show(each)
        self._captured.write()
        self._expected = Snapshot(self._tables.values())

    def _captured_modules(
        self, known: Mapping[str, nn.Module], on_mesh: Callable[[nn.Module], Any]
    ) -> Iterator[tuple[str, nn.Module]]:
        seen = set(known.values()) if self._captured.modules else set()
        for number, root in enumerate(self._captured.modules):
            if root not in seen and not on_mesh(root):
                yield from root.named_modules(seen, f"{PRIVATE}{number}")

    def _note(self, place: tuple[str, str], table: Any, keys: Iterable[Any], depth: int) -> None:
        name, path = place
        for key in keys:
            value = table[key]
            if type(value) in INERT:
                continue
            if isinstance(value, tuple):  # which can hold no copies, so its tensors are set back in place
                fixed = (each for each in value if type(each) is Tensor and is_state(each))
                self._fixed += [[each, *[each.clone()] * 2] for each in fixed]
                if depth and len(value) <= LARGEST_TABLE:
                    others = [index for index, each in enumerate(value) if not isinstance(each, Tensor)]
                    self._note(_inside(place, key), value, others, depth - 1)
            elif isinstance(value, Tensor):
                if type(value) in (Tensor, DTensor) and is_state(value):
                    self._tensors.setdefault(id(value), _Copy(value)).places.append((place, key))
            elif is_generator(value):
                self._generators.append((value, generator_state(value)))
                if not name.startswith(PRIVATE):
                    self._owned[name, path, key] = self._generators[-1]
            elif name == PRIVATE:  # where lists are logs, and helper objects are followed by name
                if isinstance(value, dict) and depth and len(value) <= LARGEST_TABLE:
                    self._add(_inside(place, key), value, depth)
            elif isinstance(value, CONTAINERS):
                if not path or (depth and len(value) <= LARGEST_TABLE):
                    self._add(_inside(place, key), value, depth)
            elif depth and is_helper(value):
                self._add(_inside(place, key), value, depth)

    def _add(self, place: tuple[str, str], value: Any, depth: int) -> None:
        table = self._tables[place] = table_of(value)
        if place[1] in STRUCTURE:
            return
        first = self._holders.setdefault(id(value), place)
        if first[0] != place[0] and place[0] != PRIVATE:  # so it is the whole model's, whose state all stages share
            self._tables.setdefault(("", f"{first[0]}, shared {first[1]}"), table)
            self.aliased |= {first, place}
        if table and not isinstance(table, set):
            self._note(place, table, table if isinstance(table, MAPPINGS) else range(len(table)), depth - 1)

    def written(self, exact_in: Callable[[str], bool] = lambda _: True) -> Changes:
        """The tensors that the running forward has changed in place.

        Asking would stall a GPU. So there a small tensor that a kernel could have changed counts as written, unless
        `exact_in` wants its module's name.
        """
        found: Changes = {}
        self._captured.read()
        for each in self._maybe_written(exact_in):
            found |= {(*place, key): _Written(each.live) for place, key in each.places}
        return found

    def changes(self, exact_in: Callable[[str], bool] = lambda _: True) -> Changes:
        """What the forward that has just run has set or written to."""
        edited = self.edited()
        written = {slot: value for slot, value in self.written(exact_in).items() if (*slot[:2], Content) not in edited}
        return dict(sorted((written | edited).items(), key=lambda pair: (pair[0][2] is Order, repr(pair[0]))))

    def edited(self) -> Changes:
        """What the running forward has put into tables, or taken out of them."""
        found: Changes = {}
        self._captured.read()
        for place in self._changed_tables():
            table, before = self._tables[place], self._start_of(place)
            if isinstance(table, MAPPINGS):
                found |= {(*place, key): value for key, value in edits_of(before, table).items()}
            else:
                found[*place, Content] = contents_of(table)
        return found

    def undone(self, earlier: Changes, now: Changes) -> Changes:
        """What overrides those of the `earlier` changes that the running forward has taken back.

        A rank that lacks an earlier stage's tensor began the step with another value, so plain ones are spelled out.
        """
        found: Changes = {}
        for name, path, key in [slot for slot in earlier if slot not in now]:
            table = self._tables[name, path]
            if path in STRUCTURE:  # each rank numbers its hooks for itself
                if path != "_modules" and hold_the_same(table, self._originals[name, path]):
                    found[name, path, Content] = Undone
            elif key is Content:
                found[name, path, key] = contents_of(table) if INERT.issuperset(map(type, table)) else Undone
            else:
                value = Undone if key is Order else table.get(key, Deleted)
                found[name, path, key] = value if value is Deleted or type(value) in INERT else Undone
        return found

    def versions(self) -> dict[Slot, tuple[Any, int]]:
        """What now lies where the step found a tensor, and how often it was written to."""
        found = {}
        for place, key in (place for each in self._tensors.values() for place in each.places):
            with suppress(LookupError), without_interception():
                value = self._tables[place][key]
                found[*place, key] = (
                    value,
                    write_count(getattr(value, "_local", value)) if torch.is_tensor(value) else 0,
                )
        return found

    def keep_generators(self) -> None:
        """Those that the modules own, and the tensors in tuples, end the step where this forward has moved them.

        A rank may run several stages, and each leaves the others' at the start.
        """
        for place, (generator, first) in enumerate(self._generators):
            if not same_state(now := generator_state(generator), first):
                self._ended[place] = generator, now
        for values in self._fixed:
            values[2] = values[0].where((values[0] != values[1]).any(), values[2])

    def moved_generators(self) -> Changes:
        """The states of the modules' generators that the step has drawn from. Blocks of two stages may share one."""
        states = {slot: generator_state(each) for slot, (each, _) in self._owned.items()}
        return {slot: now for slot, now in states.items() if not same_state(now, self._owned[slot][1])}

    def move_generators(self, states: Changes) -> None:
        _set_generators([(self._owned[slot][0], state) for slot, state in states.items() if slot in self._owned])

    def show(self, changes: Changes) -> None:
        """Lets the running forward see what another rank's has done."""
        self.apply({slot: value[0] if type(value) is _Written else value for slot, value in changes.items()})

    def resume(self, changes: Changes) -> None:
        """Goes to the state in which a forward ended."""
        self.reset()
        for each in self._tensors.values() if changes else ():
            place, key = each.places[0]
            if type(value := changes.get((*place, key))) is _Written:
                each.live = value[0]
        self.show(changes)

    def reset(self) -> None:
        """Goes back to the state in which the step began."""
        self._captured.read()
        written = self._maybe_written(lambda _: False)
        places = self._changed_tables()
        for each in written:
            each.renew()
        for place in {*places, *(place for each in written for place, _ in each.places)}:
            refill(self._tables[place], self._start_of(place))
        if written or places:
            self._expected = Snapshot(self._tables.values())
            self._captured.write()
        _set_generators(self._generators)
        for tensor, first, _ in self._fixed:
            tensor.data.copy_(first)

    def finish(self, changes: Iterable[Changes] | None) -> None:
        """Ends the step with `changes`, or without them as if it had never run."""
        self._captured.read()
        for place in {*self._changed_tables(), *(place for each in self._tensors.values() for place, _ in each.places)}:
            refill(self._tables[place], self._originals[place])
        _set_generators(self._generators if changes is None else self._ended)
        for tensor, first, last in self._fixed:
            tensor.data.copy_(first if changes is None else last)
        self._captured.write()
        for each in changes or ():
            self.apply(each)

    @torch.no_grad()
    def apply(self, changes: Changes) -> None:
        self._captured.read()
        for (name, attribute, key), value in changes.items():
            table = self._tables.get((name, attribute))
            if table is None:
                continue
            if value is Undone:
                before = self._originals[name, attribute]
                value = before if key is Order or key is Content else before.get(key, Deleted)
            if key is Content:
                refill(table, value)
            elif type(value) is not _Written:
                edit(table, key, value)
            elif (table[key].shape, table[key].dtype, type(table[key])) == (
                value[0].shape,
                value[0].dtype,
                type(value[0]),
            ):
                table[key].copy_(value[0])
            else:
                table[key] = value[0]
        self._captured.write()

    def _maybe_written(self, exact_in: Callable[[str], bool]) -> list["_Copy"]:
        assumed: list[_Copy] = []
        asked: list[_Copy] = []
        for each in self._tensors.values():
            if each.is_untouched():
                continue
            is_assumed = each.is_renewed_blindly and not any(exact_in(name) for (name, _), _ in each.places)
            (assumed if is_assumed else asked).append(each)
        return assumed + _written(asked)

    def _show(self, tensor: "_Copy") -> None:
        for place, key in tensor.places:
            self._tables[place][key] = tensor.live

    def _start_of(self, place: tuple[str, str]) -> Any:
        start = self._originals[place].copy()
        for key, value in list(items_of(start)):
            if id(value) in self._tensors:
                start[key] = self._tensors[id(value)].live
        return start

    def _changed_tables(self) -> list[tuple[str, str]]:
        if self._expected.is_current():
            return []
        filled = ((place, table) for place, table in self._tables.items() if table or self._originals[place])
        return [place for place, table in filled if not hold_the_same(table, self._start_of(place))]


class _Written(tuple[Tensor]):
    """Holds a tensor that was changed in place, so that the original takes its values."""

    def __new__(cls, items: Any) -> "_Written":
        return super().__new__(cls, (items,) if isinstance(items, Tensor) else items)


def is_write(change: Any) -> bool:
    """Whether a value of `Changes` stands for a tensor that was changed in place."""
    return type(change) is _Written


def repeated(earlier: Changes, later: Changes) -> set[Slot]:
    """The slots to which both give the same value."""
    return {
        slot
        for slot in earlier.keys() & later.keys()
        if (hold_the_same if slot[2] is Order or slot[2] is Content else operator.is_)(earlier[slot], later[slot])
    }


class _Copy:
    def __init__(self, original: Tensor) -> None:
        self.original = original
        self.places: list[tuple[tuple[str, str], Any]] = []
        shard = getattr(original, "_local", original)
        self.is_renewed_blindly = not shard.is_cpu and shard.nbytes <= LARGEST_BLIND_COPY
        self.renew()

    def renew(self) -> None:
        original = self.original
        shard = getattr(original, "_local", original)
        shard = shard.clone() if shard.is_cpu else sealed_clone(shard)
        self.live = wrap(shard, original._layout) if type(original) is DTensor else shard
        vars(self.live).update(copy.copy(original._attributes() if type(original) is DTensor else vars(original)))
        own(self.live)

    def is_untouched(self) -> bool:
        shard = getattr(self.live, "_local", self.live)
        return type(self.live) is type(self.original) and not shard.is_cpu and is_untouched(shard)

    def was_written(self) -> bool | Tensor:
        """Going by values, since neither a write through `.data` nor batch norm's kernel changes the version."""
        if type(self.live) is not type(self.original):
            return True
        live, original = (getattr(each, "_local", each) for each in (self.live, self.original))
        if write_count(live) > 0 or any(getattr(live, fact) != getattr(original, fact) for fact in _FACTS):
            return True
        if live.is_cpu and torch.equal(live, original):
            return False
        differs = ((live != original) & ~(live.isnan() & original.isnan())).any()
        return bool(differs) if live.is_cpu else differs


def _written(copies: list[_Copy]) -> list[_Copy]:
    """The answers for all that lie on a GPU are read in one transfer."""
    answers = [each.was_written() for each in copies]
    unread = [each for each in answers if isinstance(each, Tensor)]
    read = iter(torch.stack([each.to(unread[0].device) for each in unread]).tolist() if unread else ())
    return list(itertools.compress(copies, (next(read) if isinstance(each, Tensor) else each for each in answers)))


def is_generator(value: Any) -> bool:
    """An array that is no data counts as one, since it is saved and set back in the same way."""
    if type(value) is np.ndarray:
        return value.size <= LARGEST_ARRAY and value.flags.writeable
    return type(value) in _GENERATORS


def generator_state(generator: Any) -> Any:
    return _GENERATORS[type(generator)][0](generator)


def set_generator_state(generator: Any, state: Any) -> None:
    _GENERATORS[type(generator)][1](generator, state)


def is_state(tensor: Any) -> bool:
    """Other tensors are weights or their stand-ins, or are left from an earlier forward's graph."""
    shard = tensor._local if type(tensor) is DTensor else tensor
    timeless = type(tensor) is not DTensor or tensor._layout.mesh._time is None
    dense = shard.layout is torch.strided and not shard.is_meta and 0 not in shard.stride()
    return timeless and dense and not shard.requires_grad and not isinstance(tensor, nn.Parameter)


def _inside(place: tuple[str, str], key: Any) -> tuple[str, str]:
    name, path = place
    return name, f"{path}[{key!r}]" if path or not isinstance(key, str) else key


def _set_generators(states: list[tuple[Any, Any]]) -> None:
    for generator, state in states:
        set_generator_state(generator, state)
