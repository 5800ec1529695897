"""Finds what a `loss_fn` may change beside its arguments: variables of its closure, globals, and objects in those.

It follows only names that the user's own code spells, so a data loader beside a running mean is left alone. So is
what is appended to a list, which is a log.
"""

import dis
import functools
import sys
import sysconfig
import types
from collections import ChainMap, UserDict, UserList
from collections.abc import Hashable, Iterable, Iterator
from typing import Any, NamedTuple

from torch import Tensor, nn

from shardwise.training.microbatching.tables import CONTAINERS, MAPPINGS, Deleted, attributes_of, has_slots

LARGEST_TABLE = 256  # entries; a larger one is data
LARGEST_ARRAY = 1 << 20  # elements; likewise
_DEEPEST = 6
_HOLDERS = (types.SimpleNamespace, UserDict, UserList, ChainMap)
_INSTALLED = (sysconfig.get_path("purelib"), sysconfig.get_path("platlib"))
_STORES = ("STORE_DEREF", "STORE_GLOBAL", "STORE_ATTR", "STORE_SUBSCR")
_ITEM = "[]"  # among the stored names, for an assignment to any item
_DICT_WRITES = ("update", "setdefault", "pop", "clear")


@functools.cache
def _is_users(module: str | None) -> bool:
    """Libraries keep caches, locks and threads, which must never be set back."""
    package = (module or "").partition(".")[0]
    file = getattr(sys.modules.get(module or ""), "__file__", None) or ""
    return package != "shardwise" and package not in sys.stdlib_module_names and not file.startswith(_INSTALLED)


def is_helper(value: Any) -> bool:
    """Whether it is an object that keeps the user's state in its attributes."""
    kind = type(value)
    own = kind in _HOLDERS or _is_users(kind.__module__)
    return own and not isinstance(value, nn.Module | Tensor | type) and (hasattr(value, "__dict__") or has_slots(kind))


def table_of(value: Any) -> Any:
    """A container or a tuple itself, the attributes of a helper, or else None."""
    return value if isinstance(value, (*CONTAINERS, tuple)) else attributes_of(value) if is_helper(value) else None


class _Names(NamedTuple):
    used: frozenset[str] = frozenset()
    stored: frozenset[str] = frozenset()
    writes: bool = False  # whether anything is changed in place

    def joined(self, other: "_Names") -> "_Names":
        return _Names(self.used | other.used, self.stored | other.stored, self.writes or other.writes)


@functools.lru_cache(1024)
def _names_in(code: types.CodeType) -> _Names:
    steps = list(dis.get_instructions(code))
    names = _Names(
        frozenset(code.co_names),
        frozenset(each.argval or _ITEM for each in steps if each.opname in _STORES),
        any(each.opname == "STORE_SUBSCR" or (each.opname == "BINARY_OP" and "=" in each.argrepr) for each in steps)
        or any(name in _DICT_WRITES or (name.endswith("_") and not name.endswith("__")) for name in code.co_names),
    )
    inner = (_names_in(each) for each in code.co_consts if isinstance(each, types.CodeType))
    return functools.reduce(_Names.joined, inner, names)


class Captured:
    """`table` mirrors the variables, between a `read` and a `write`."""

    def __init__(self, function: Any, always: tuple[type, ...]) -> None:
        """Values of the types in `always` may change in any call, as generators do."""
        self._always, self._names = always, _Names()
        root = function.func if isinstance(function, functools.partial) else function
        call = getattr(root, "__func__", None) or type(root).__call__
        self._trusted = {id(root), id(call), id(getattr(root, "__self__", root))}  # even if they are installed
        self.modules: list[nn.Module] = []
        self._homes: dict[Hashable, tuple[Any, Any]] = {}
        while True:  # a method that is found late may name attributes of an object that was found early
            names = self._names
            self._seen: dict[int, Any] = {}
            self._visit(function, _DEEPEST)
            if names == self._names:
                break
        self.table: dict[Hashable, Any] = {}
        self.read()

    def shared_with(self, hooks: Iterable[Any]) -> Any:
        """An object with the lists and dicts that `hooks` reach too. They are no logs: each forward fills them anew."""
        own = {key: each for key, each in self._seen.items() if isinstance(each, list | dict)}
        hooked = {key for hook in (hooks if own else ()) for key in Captured(hook, ())._seen}
        return types.SimpleNamespace(**{str(place): own[key] for place, key in enumerate(own) if key in hooked})

    def read(self) -> None:
        for key, (home, name) in self._homes.items():
            self.table[key] = _get(home, name)

    def write(self) -> None:
        for key, (home, name) in self._homes.items():
            if (value := self.table.get(key, Deleted)) is not _get(home, name):
                _set(home, name, value)

    def _visit(self, value: Any, depth: int) -> None:
        if not depth or id(value) in self._seen:
            return
        self._seen[id(value)] = value
        for each in self._inside(value):
            self._visit(each, depth - 1)

    def _inside(self, value: Any) -> Iterator[Any]:
        if isinstance(value, nn.Module):
            self.modules += [] if value in self.modules else [value]
        elif isinstance(value, functools.partial):
            yield from (value.func, *value.args)
            yield from (self._variable(value.keywords, name) for name in value.keywords)
        elif isinstance(value, types.MethodType):
            yield from (value.__func__, value.__self__)
        elif isinstance(value, types.FunctionType):
            yield vars(value).get("__wrapped__")
            if id(value) in self._trusted or _is_users(value.__globals__.get("__name__")):
                own = _names_in(value.__code__)
                self._names = self._names.joined(own)
                cells = zip(value.__closure__ or (), value.__code__.co_freevars, strict=True)
                yield from (self._variable(cell, name) for cell, name in cells)
                yield from (self._variable(value.__globals__, name) for name in sorted(own.used))
                yield from value.__defaults__ or ()
        elif type(value) is list and len(value) <= LARGEST_TABLE and _ITEM in self._names.stored:
            self._homes |= {(id(value), place): (value, place) for place in range(len(value))}
            yield from tuple(value)
        elif type(value) in (dict, list, tuple) and len(value) <= LARGEST_TABLE:
            yield from tuple(value.values() if isinstance(value, dict) else value)
        elif is_helper(value) or (id(value) in self._trusted and type(getattr(value, "__dict__", None)) is dict):
            attributes = attributes_of(value)
            for name in ("__call__", *sorted(self._names.used)):
                yield from (self._variable(attributes, name), getattr(type(value), name, None))

    def _variable(self, home: Any, name: str) -> Any:
        value = _get(home, name)
        writable = (type(value) is Tensor and value.numel() <= LARGEST_ARRAY) or (
            isinstance(value, dict) and len(value) <= LARGEST_TABLE
        )
        if name in self._names.stored or isinstance(value, self._always) or (self._names.writes and writable):
            self._homes[id(home), name] = home, name
        return value


def _get(home: Any, name: Any) -> Any:
    try:
        return home[name] if isinstance(home, (*MAPPINGS, list)) else home.cell_contents
    except (LookupError, ValueError):
        return Deleted


def _set(home: Any, name: Any, value: Any) -> None:
    if isinstance(home, list):
        home[name : name + 1] = [] if value is Deleted else [value]
    elif not isinstance(home, MAPPINGS):
        home.cell_contents = None if value is Deleted else value
    elif value is Deleted:
        del home[name]
    else:
        home[name] = value
