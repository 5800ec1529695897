"""Follows the values in an optimizer's step, to see whether it makes one number out of several parameters."""

import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from shardwise._torch.pytree import tree_leaves
from shardwise.tensor.dtensor import DTensor
from shardwise.tensor.fallback import name_of


class Mixing(TorchFunctionMode):
    """While `is_on()`, it notes whose values each result holds. They are kept by storage, which views share."""

    def __init__(self, owned: Mapping[int, Iterable[Any]], is_on: Callable[[], bool]) -> None:
        super().__init__()
        self.found = False
        self._is_on = is_on
        self._owners: weakref.WeakKeyDictionary[Any, frozenset[int]] = weakref.WeakKeyDictionary()
        for owner, values in owned.items():
            self._owners.update(dict.fromkeys(_storages(values), frozenset([owner])))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = func(*args, **kwargs or {}), name_of(func)
        if name.startswith(("_foreach", "_fused")) or name == "grad" or not self._is_on():
            if name == "_foreach_norm":
                for tensor, norm in zip(args[0], result, strict=True):
                    self._note([tensor], norm)
            return result
        views = [each for each in tree_leaves(result) if isinstance(each, Tensor) and not (args and each is args[0])]
        if (shared := _storages(views)) and set(shared) == set(_storages(args[:1])):
            if not views[0].ndim and len(self._owners.get(shared[0], ())) > 1:
                del self._owners[shared[0]]  # one number out of a stack is only one parameter's
            return result
        return self._note(tree_leaves((args, kwargs)), result, is_read=name == "item")

    def _note(self, operands: list[Any], result: Any, is_read: bool = False) -> Any:
        owners = frozenset[int]().union(
            *(self._owners.get(storage, ()) for storage in _storages(operands)),
            *(each.owners for each in operands if isinstance(each, _Number)),
        )
        if is_read:
            return _Number(result, owners, self) if isinstance(result, float) and len(owners) == 1 else result
        if isinstance(result, Tensor) and owners:
            self._owners.update(dict.fromkeys(_storages([result]), owners))
            self.found |= len(owners) > 1 and not result.ndim and result.is_floating_point()
        return result


class _Number(float):
    """What `item()` gave, or arithmetic on that."""

    owners: frozenset[int]
    watch: Mixing

    def __new__(cls, value: float, owners: frozenset[int], watch: Mixing) -> "_Number":
        number = super().__new__(cls, value)
        number.owners, number.watch = owners, watch
        return number

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return float, (float(self),)


def _arithmetic(name: str) -> Callable[[_Number, Any], Any]:
    def method(number: _Number, other: Any) -> Any:
        result = getattr(float, name)(number, other)
        if not isinstance(result, float):
            return result
        owners = number.owners | other.owners if isinstance(other, _Number) else number.owners
        number.watch.found |= len(owners) > 1
        return _Number(result, owners, number.watch)

    return method


for _name in (f"__{side}{op}__" for op in ("add", "sub", "mul", "truediv", "pow") for side in ("", "r")):
    setattr(_Number, _name, _arithmetic(_name))


def _storages(values: Iterable[Any]) -> list[Any]:
    shards = (each._local if isinstance(each, DTensor) else each for each in values if isinstance(each, Tensor))
    return [shard.untyped_storage() for shard in shards if shard.layout is torch.strided]
