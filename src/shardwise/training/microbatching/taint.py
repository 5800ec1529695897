"""Marks the values that depend on a total, or on what another stage has. A mark lies on the storage, as do writes."""

import enum
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any, NoReturn

from torch import Tensor

from shardwise._torch.tensors import without_interception
from shardwise.errors import ShardwiseError
from shardwise.tensor.dtensor import DTensor
from shardwise.tensor.watching import active_watch
from shardwise.training.microbatching.axis import EXPIRED

_MARK = "_shardwise_taint"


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


def marks_of(tensor: Tensor) -> dict[str, Any]:
    """The attributes of the tensor's storage. A sparse tensor has none, and is never marked."""
    shard = tensor._local if type(tensor) is DTensor else tensor
    with without_interception():
        return {} if shard.is_sparse else vars(shard.untyped_storage())


def taint_of(tensor: Tensor) -> Taint | None:
    return marks_of(tensor).get(_MARK) if type(tensor) is DTensor or type(tensor) is TaintedPlain else None


def is_placeholder(tensor: Tensor) -> bool:
    taint = taint_of(tensor)
    return isinstance(tensor, Expired | ExpiredPlain) or (taint is not None and taint.level > Level.DERIVED)


def reclass(tensor: Any, kind: type[Tensor]) -> None:
    tensor.__class__ = kind


def mark(tensor: Tensor, taint: Taint) -> Tensor:
    marks_of(tensor)[_MARK] = taint
    if type(tensor) is Tensor:
        reclass(tensor, TaintedPlain)
    return tensor


def clear(tensor: Tensor) -> None:
    marks_of(tensor).pop(_MARK, None)
    if type(tensor) is TaintedPlain:
        reclass(tensor, Tensor)


class TaintedPlain(Tensor):
    """A plain tensor has this class while it is marked, so that the watch sees its ops."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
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
