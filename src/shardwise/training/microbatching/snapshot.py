"""Tells quickly that many dicts, lists, sets and deques still hold the very objects that they held."""

import operator
from collections.abc import Iterable
from itertools import chain
from typing import Any


class Snapshot:
    """Comparing it runs no Python code for each table. A table that was only reordered may count as changed."""

    def __init__(self, tables: Iterable[Any]) -> None:
        self._tables = list(tables)
        self._lengths = list(map(len, self._tables))
        filled = list(filter(len, self._tables))
        self._views = filled + [dict.values(each) for each in filled if isinstance(each, dict)]
        self._items = list(chain.from_iterable(self._views))

    def is_current(self) -> bool:
        if list(map(len, self._tables)) != self._lengths:
            return False
        return all(map(operator.is_, chain.from_iterable(self._views), self._items))
