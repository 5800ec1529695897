"""The calls that a trace is good for: the same arguments and constants, and sizes that pass its guards."""

import dataclasses
import inspect
import re
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from shardwise import trees
from shardwise.pipelining.stages import GLOBALS, compiled
from shardwise.trees import Path


@dataclasses.dataclass(frozen=True)
class Slot:
    """Stands for one of a trace's flat inputs or outputs."""

    _is_tree_leaf = True
    index: int


def fill(template: Any, values: Sequence[Any]) -> Any:
    """`template` with a value in each slot."""
    return trees.map_leaves(lambda _, leaf: values[leaf.index] if isinstance(leaf, Slot) else leaf, template)


def argument_leaves(signature: inspect.Signature, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[Path, Any]:
    """The leaves of a call, defaults too, by a path that starts with the argument's name however it was passed."""
    bound = signature.bind(*args, **kwargs)
    bound.apply_defaults()
    named: dict[str, Any] = {}
    for name, value in bound.arguments.items():
        named |= value if signature.parameters[name].kind is inspect.Parameter.VAR_KEYWORD else {name: value}
    return trees.leaves(named)


@dataclasses.dataclass(frozen=True)
class TracedCall:
    signature: inspect.Signature
    leaves: dict[Path, Any]  # a Slot for each input, else the constant that was traced
    sizes: list[tuple[str, ...]]
    dtypes: list[torch.dtype | None]  # None where the traced code does not depend on it
    guards: list[str]

    def inputs(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[torch.Tensor]:
        """The trace's flat inputs for this call. Raises if the module would have done something else with it."""
        given = argument_leaves(self.signature, args, kwargs)
        tensors: dict[int, tuple[str, torch.Tensor]] = {}
        for path in {**self.leaves, **given}:
            name, traced, value = trees.spell(str(path[0]), path[1:]), self.leaves.get(path), given.get(path)
            if isinstance(traced, Slot) and isinstance(value, torch.Tensor):
                tensors[traced.index] = name, value
            elif not trees.equal(traced, value):
                raise ValueError(
                    f"The pipe was traced with {name} as {_show(traced)}, but is called with {_show(value)}. "
                    "Only tensors may change between calls: pass pipeline() an example like this call."
                )
        ordered = [tensors[index] for index in range(len(self.sizes))]
        self._check(ordered)
        return [tensor for _, tensor in ordered]

    def _check(self, tensors: list[tuple[str, torch.Tensor]]) -> None:
        symbols: dict[str, int] = {}
        spelling: dict[str, str] = {}
        for (name, tensor), sizes, dtype in zip(tensors, self.sizes, self.dtypes, strict=True):
            if tensor.ndim != len(sizes):
                raise _misfit(f"{name}.ndim == {len(sizes)}", tensors)
            if dtype not in (None, tensor.dtype):
                raise _misfit(f"{name}.dtype == {dtype}", tensors)
            for dim, (size, found) in enumerate(zip(sizes, tensor.shape, strict=True)):
                if found != (int(size) if size.isdecimal() else symbols.setdefault(size, found)):
                    raise _misfit(f"{name}.shape[{dim}] == {spelling.get(size, size)}", tensors)
                if not size.isdecimal():
                    spelling.setdefault(size, f"{name}.shape[{dim}]")
        for guard in self.guards:
            if not eval(compiled(guard, "eval"), GLOBALS | symbols):
                raise _misfit(re.sub(r"\w+", lambda word: spelling.get(word[0], word[0]), guard), tensors)


def _show(value: Any) -> str:
    return "a tensor" if isinstance(value, Slot | torch.Tensor) else repr(value)


def _misfit(condition: str, tensors: list[tuple[str, torch.Tensor]]) -> ValueError:
    found = ", ".join(f"{name}: {tensor.dtype}{list(tensor.shape)}" for name, tensor in tensors)
    return ValueError(
        f"The pipe's trace holds only where {condition}, but it is called with {found}. "
        "Pass pipeline() an example like this call, or use sw.parallelize on the module itself, which does not trace."
    )
