"""The tables in which state is kept: dicts, lists, sets, deques and the attributes of objects, and how they change."""

import operator
import types
from collections import deque
from collections.abc import Iterable, Iterator, MutableMapping
from itertools import chain
from typing import Any


class Deleted:
    """Stands for the value of a key that was removed."""


class Order:
    """Stands for a key whose value has all the keys, in their order."""


class Slots(MutableMapping[str, Any]):
    """`vars` for an object whose class has `__slots__`."""

    def __init__(self, owner: Any) -> None:
        self._owner, self._others = owner, getattr(owner, "__dict__", {})
        members = chain.from_iterable(vars(kind).items() for kind in reversed(type(owner).__mro__))
        self._slots = {name: each for name, each in members if isinstance(each, types.MemberDescriptorType)}

    def __getitem__(self, name: str) -> Any:
        try:
            return self._slots[name].__get__(self._owner) if name in self._slots else self._others[name]
        except AttributeError:
            raise KeyError(name) from None

    def __setitem__(self, name: str, value: Any) -> None:
        if name in self._slots:
            self._slots[name].__set__(self._owner, value)
        else:
            self._others[name] = value

    def __delitem__(self, name: str) -> None:
        if name in self._slots:
            self._slots[name].__delete__(self._owner)
        else:
            del self._others[name]

    def __iter__(self) -> Iterator[str]:
        return chain(filter(self.__contains__, self._slots), self._others)

    def __len__(self) -> int:
        return sum(1 for _ in self)


MAPPINGS = (dict, Slots)
CONTAINERS = (dict, list, set, deque)


def has_slots(kind: type) -> bool:
    return hasattr(kind, "__slots__") and any(vars(each).get("__slots__") for each in kind.__mro__)


def attributes_of(value: Any) -> Any:
    return Slots(value) if has_slots(type(value)) else vars(value)


def items_of(table: Any) -> Iterable[tuple[Any, Any]]:
    """A set has none, since its members have no places."""
    return table.items() if isinstance(table, MAPPINGS) else () if isinstance(table, set) else enumerate(table)


def contents_of(table: Any) -> Any:
    """A plain copy, since that of a subclass may need arguments."""
    return dict(table) if isinstance(table, MAPPINGS) else set(table) if isinstance(table, set) else list(table)


def hold_the_same(first: Any, second: Any) -> bool:
    if isinstance(first, MAPPINGS):
        return _identical(first, second) and _identical(first.values(), second.values())
    return first == second if isinstance(first, set) else _identical(first, second)


def _identical(first: Any, second: Any) -> bool:
    return len(first) == len(second) and all(map(operator.is_, first, second))


def edits_of(before: Any, mapping: Any) -> dict[Any, Any]:
    """What `edit` needs to make `mapping` from `before`. They may come in any order, but for `Order`, which is last."""
    edits = {key: Deleted for key in before if key not in mapping}
    edits |= {key: value for key, value in mapping.items() if before.get(key, Deleted) is not value}
    kept, added = [key for key in before if key in mapping], [key for key in mapping if key not in before]
    return edits if _identical(mapping, kept + added[:1]) else edits | {Order: dict.fromkeys(mapping)}


def edit(mapping: Any, key: Any, value: Any) -> None:
    if key is Order:
        for each in filter(mapping.__contains__, value):
            mapping[each] = mapping.pop(each)
    elif value is Deleted:
        mapping.pop(key, None)
    else:
        mapping[key] = value


def refill(table: Any, content: Any) -> None:
    table.clear()
    (table.extend if isinstance(table, list | deque) else table.update)(content)


class Snapshot:
    """Tells whether many tables hold the very objects that they held, and runs no Python code for each of them."""

    def __init__(self, tables: Iterable[Any]) -> None:
        self._tables = list(tables)
        self._lengths = list(map(len, self._tables))
        filled = list(filter(len, self._tables))
        self._views = filled + [dict.values(each) for each in filled if isinstance(each, dict)]
        self._views += [each.values() for each in filled if type(each) is Slots]
        self._items = list(chain.from_iterable(self._views))

    def is_current(self) -> bool:
        if list(map(len, self._tables)) != self._lengths:
            return False
        return all(map(operator.is_, chain.from_iterable(self._views), self._items))
