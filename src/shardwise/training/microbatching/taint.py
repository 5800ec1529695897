"""Marks the values that depend on a total, or on what another stage has. A mark lies on the storage, as do writes."""

import enum
import weakref
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch import Tensor

from shardwise._torch.tensors import storage_address, without_interception
from shardwise.errors import ShardwiseError
from shardwise.tensor.dispatch import is_tensor_like
from shardwise.tensor.dtensor import DTensor
from shardwise.tensor.watching import active_watch
from shardwise.training.microbatching.axis import EXPIRED

MARKED: dict[int, tuple["Taint", weakref.ref]] = {}
"""By the storage's address, for as long as the storage lives."""


class Level(enum.IntEnum):
    """From LINEAR on, the tensor's numbers are placeholders."""

    DERIVED = 0  # from totals that are known
    LINEAR = 1  # an affine function of totals that are not, so its gradient with respect to them is known
    UNKNOWN = 2  # any other function of those
    MISSING = 3  # from a stand-in for another stage's weight or output


@dataclass(eq=False)
class Taint:
    level: Level
    causes: frozenset[Hashable] = frozenset()  # what is missing


DERIVED, UNKNOWN = Taint(Level.DERIVED), Taint(Level.UNKNOWN)


def storage_of(tensor: Tensor) -> torch.UntypedStorage:
    shard = tensor._local if type(tensor) is DTensor else tensor
    with without_interception():
        return torch.UntypedStorage() if shard.is_sparse else shard.untyped_storage()


def taint_of(tensor: Tensor) -> Taint | None:
    if type(tensor) is DTensor:
        found = None if tensor._lazy else MARKED.get(storage_address(tensor._local))
    else:
        found = MARKED.get(storage_address(tensor)) if type(tensor) is TaintedPlain else None
    return found and found[0]


def is_placeholder(tensor: Tensor) -> bool:
    taint = taint_of(tensor)
    return isinstance(tensor, Expired | ExpiredPlain) or (taint is not None and taint.level > Level.DERIVED)


def reclass(tensor: Any, kind: type[Tensor]) -> None:
    tensor.__class__ = kind


def mark(tensor: Tensor, taint: Taint) -> Tensor:
    address = storage_address(tensor._local if type(tensor) is DTensor else tensor)
    MARKED[address] = taint, weakref.ref(storage_of(tensor), lambda _: MARKED.pop(address, None))
    if type(tensor) is Tensor:
        reclass(tensor, TaintedPlain)
    return tensor


def clear(tensor: Tensor) -> None:
    MARKED.pop(storage_address(tensor._local if type(tensor) is DTensor else tensor), None)
    if type(tensor) is TaintedPlain:
        reclass(tensor, Tensor)


class TaintedPlain(Tensor):
    """A plain tensor has this class while it is marked, so that the watch sees its ops."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(map(is_tensor_like, types)):
            return NotImplemented
        watch = active_watch()
        if watch is None:
            raise ShardwiseError(EXPIRED)
        return watch.call(func, args, kwargs or {})


class ExpiredPlain(Tensor):
    @classmethod
    def __torch_function__(cls, *_: Any, **__: Any) -> NoReturn:
        raise ShardwiseError(EXPIRED)


class Expired(DTensor):
    """A placeholder that outlived its step, and whose value could not be filled in."""

    @property
    def _local(self) -> NoReturn:  # type: ignore[override]
        raise ShardwiseError(EXPIRED)

    @classmethod
    def __torch_function__(cls, *_: Any, **__: Any) -> NoReturn:
        raise ShardwiseError(EXPIRED)

    def __repr__(self, **_: Any) -> str:  # type: ignore[override]
        return "DTensor(expired)"
