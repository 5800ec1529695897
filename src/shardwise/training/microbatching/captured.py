"""The state that a loss function keeps between calls, such as a running baseline or a count of steps.

It is called for every microbatch, but must advance once. So its state is shown to `ModuleState` as attributes.
"""

import dis
import functools
import inspect
from collections.abc import Callable
from types import CodeType, SimpleNamespace
from typing import Any

from torch import Tensor, nn

PREFIX = "/"  # of the holders' names, which no module's has


class Captured:
    """Calls `function`. `holders` has its object, the modules that it names, and the outer variables that it sets."""

    def __init__(self, function: Callable[..., Any], is_foreign: Callable[[nn.Module], bool]) -> None:
        self._function, named = function, []
        while isinstance(function, functools.partial):
            named += [*function.args, *function.keywords.values()]
            function = function.func
        owner = getattr(function, "__self__", None if inspect.isroutine(function) else function)
        code: Any = getattr(function, "__code__", None)
        cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True)) if code else {}
        self._cells, self._globals = cells, getattr(function, "__globals__", {})
        outer = {name: self._globals[name] for name in (code.co_names if code else ()) if name in self._globals}
        outer |= {name: cell.cell_contents for name, cell in cells.items() if _is_filled(cell)}
        stored, writes = _effects(code) if code else ((), False)
        own = {name: value for name, value in outer.items() if name in stored or (writes and type(value) is Tensor)}
        self._variables, self._names = SimpleNamespace(**own), list(own)
        self.holders: dict[str, Any] = {PREFIX: self._variables}
        if hasattr(owner, "__dict__") and not isinstance(owner, type | nn.Module) and not inspect.ismodule(owner):
            self.holders[f"{PREFIX}self"] = owner
            named += vars(owner).values()
        modules = (each for each in (owner, *named, *outer.values()) if isinstance(each, nn.Module))
        members = dict.fromkeys(member for each in modules if is_foreign(each) for member in each.modules())
        self.holders |= {f"{PREFIX}{place}": member for place, member in enumerate(members)}

    def __call__(self, *args: Any) -> Any:
        before = list(map(self._get, self._names))
        self.publish()
        try:
            return self._function(*args)
        finally:
            for name, value in zip(self._names, before, strict=True):
                setattr(self._variables, name, self._get(name))
                self._set(name, value)

    def publish(self) -> None:
        """Gives the function's outer variables the values of the attributes."""
        for name in self._names:
            self._set(name, getattr(self._variables, name))

    def _get(self, name: str) -> Any:
        return self._cells[name].cell_contents if name in self._cells else self._globals[name]

    def _set(self, name: str, value: Any) -> None:
        if name in self._cells:
            self._cells[name].cell_contents = value
        else:
            self._globals[name] = value


@functools.lru_cache(256)
def _effects(code: CodeType) -> tuple[frozenset[str], bool]:
    """The outer variables that the code assigns, and whether it names an in-place method."""
    stores = (each.argval for each in dis.get_instructions(code) if each.opname in ("STORE_DEREF", "STORE_GLOBAL"))
    return frozenset(stores), any(name.endswith("_") and not name.startswith("_") for name in code.co_names)


def _is_filled(cell: Any) -> bool:
    try:
        cell.cell_contents  # noqa: B018
    except ValueError:
        return False
    return True
