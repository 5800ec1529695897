"""Sends a function to the processes of `launch`, and their results back.

What can be imported travels by name, and the rest (lambdas, closures, a notebook's cells) by value. A script that
launches under `if __name__ == "__main__":` is imported again in each rank, so that its top-level set-up happens there
too. A script without that guard is never imported again.
"""

import ast
import importlib.machinery
import importlib.util
import io
import multiprocessing.spawn
import os
import pickle
import sys
import sysconfig
import tokenize
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import FrameType, ModuleType
from typing import Any

import cloudpickle

from shardwise import errors
from shardwise.runtime import world
from shardwise.runtime.pickling import ValuePickler
from shardwise.runtime.rank_state import Numerics

_SLOW_LIBRARIES = ("torch", "transformers", "peft", "shardwise")
_opening = False


@dataclass(frozen=True)
class PackedCall:
    """A call of `fn(rank, *args)`, with what a fresh process needs to make it as the caller would."""

    call: bytes
    main: dict[str, str]  # how to import the script again, for multiprocessing.spawn.prepare
    module_files: dict[str, str]
    numerics: Numerics
    warning_filters: list[Any]

    @classmethod
    def pack(cls, fn: Callable[..., Any], args: Sequence[Any]) -> "PackedCall":
        main, names = _guarded_script()
        buffer = io.BytesIO()
        try:
            _CallPickler(buffer, names).dump((fn, tuple(args)))
        except Exception as error:
            name = getattr(fn, "__qualname__", repr(fn))
            raise TypeError(
                f"The function {name} cannot be sent to another process, because of a value that it uses or is given: "
                f"{error}. Make that value inside the function, define the function at the top level of a module, "
                "or use sw.simulate."
            ) from None
        ours = [entry for entry in warnings.filters if entry[2].__module__ == errors.__name__]
        return cls(buffer.getvalue(), main, _module_files(), Numerics.capture(), ours)

    def __call__(self) -> Any:
        global _opening
        _opening = True
        sys.meta_path.append(_FileFinder(self.module_files))
        multiprocessing.spawn.prepare(self.main)
        fn, args = pickle.loads(self.call)
        _opening = False
        rank = world.rank()
        self.numerics.restore()
        for action, message, category, module, line in reversed(self.warning_filters):
            patterns = [getattr(pattern, "pattern", pattern or "") for pattern in (message, module)]
            warnings.filterwarnings(action, patterns[0], category, patterns[1], line)
        return fn(rank, *args)


def check_not_reentered() -> None:
    if _opening:
        raise errors.ShardwiseError(
            "A rank imported your module to find its function, and the import called sw.launch again. "
            'Put the call under `if __name__ == "__main__":`.'
        )


def libraries_of(fn: Callable[..., Any]) -> list[str]:
    """The slow library modules that the module of `fn` has imported, and that every rank will therefore import."""
    names = set()
    for value in list(getattr(fn, "__globals__", {}).values()):
        if isinstance(value, ModuleType):
            names.add(value.__name__)
        elif isinstance(value, type | type(libraries_of)):
            names.add(str(value.__module__))
    return sorted(name for name in names if name.partition(".")[0] in _SLOW_LIBRARIES)


def pack_result(result: Any) -> bytes:
    buffer = io.BytesIO()
    try:
        _ResultPickler(buffer).dump(result)
    except Exception as error:
        raise TypeError(f"The result cannot be sent back: {error}. Return tensors and plain data.") from None
    return buffer.getvalue()


class _CallPickler(cloudpickle.Pickler):
    def __init__(self, file: io.BytesIO, script_names: Sequence[str]) -> None:
        super().__init__(file)
        script = vars(sys.modules["__main__"])
        self._names = {id(script[name]): name for name in script_names if name in script}

    def reducer_override(self, value: Any) -> Any:
        if id(value) in self._names:
            return _from_script, (self._names[id(value)],)
        return super().reducer_override(value)


class _ResultPickler(ValuePickler):
    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if kind.__module__.startswith("shardwise.") and kind.__name__ in ("DTensor", "DeviceMesh"):
            raise TypeError(f"a {kind.__name__} has no meaning outside its job (.full_tensor() gives a plain tensor)")
        return super().reducer_override(value)


def _from_script(name: str) -> Any:
    return getattr(sys.modules["__main__"], name)


def _guarded_script() -> tuple[dict[str, str], list[str]]:
    """If the script is now running its `__main__` guard: how to import it, and the functions and classes that gives."""
    script = sys.modules["__main__"]
    path, line = getattr(script, "__file__", None), None
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        if frame.f_globals is vars(script) and frame.f_code.co_name == "<module>":
            line = frame.f_lineno
        frame = frame.f_back
    name = getattr(getattr(script, "__spec__", None), "name", None)
    if path is None or line is None or (name or "").endswith("__main__"):
        return {}, []
    try:
        with tokenize.open(path) as source:
            body = ast.parse(source.read()).body
    except (OSError, SyntaxError, ValueError):
        return {}, []
    guards = [node for node in body if isinstance(node, ast.If) and "__name__" in ast.unparse(node.test)]
    if not any(node.lineno <= line <= (node.end_lineno or 0) for node in guards):
        return {}, []
    main = {"init_main_from_name": name} if name else {"init_main_from_path": os.path.abspath(path)}
    return main, [node.name for node in body if isinstance(node, ast.FunctionDef | ast.ClassDef)]


def _module_files() -> dict[str, str]:
    installed = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
    files = {
        name: vars(module).get("__file__") for name, module in list(sys.modules.items()) if type(module) is ModuleType
    }
    return {name: file for name, file in files.items() if isinstance(file, str) and not file.startswith(installed)}


class _FileFinder:
    """Finds the modules that the caller loaded from files which are not on its path, as test runners do."""

    def __init__(self, files: dict[str, str]) -> None:
        self._files = files

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> importlib.machinery.ModuleSpec | None:
        if name in self._files:
            return importlib.util.spec_from_file_location(name, self._files[name])
        if any(known.startswith(f"{name}.") for known in self._files):
            return importlib.machinery.ModuleSpec(name, None, is_package=True)
        return None
