"""The mesh of one microbatch, and what ends a forward that cannot go on."""

import sys
from types import CodeType
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from shardwise.errors import ShardwiseError
from shardwise.mesh import DeviceMesh
from shardwise.tensor.dtensor import DTensor, wrap
from shardwise.tensor.layout import Layout
from shardwise.tensor.watching import active_watch
from shardwise.transport.group import Group

EXPIRED = (
    "This tensor is one microbatch's part of a value, and was kept after that microbatch ended. To keep a value from "
    "inside a step, take .item() or .full_tensor() of it there."
)


class Crossing(ShardwiseError):
    """An op needs other microbatches' shards. Within a step the watch catches this, and makes the operands whole."""


class Stop(BaseException):
    """Ends a forward. It is no Exception, so that a model cannot catch it by accident."""


class Pending(Stop):
    """The forward needs a total that a later microbatch completes. The argument says where."""


class Whole(Stop):
    """The samples cannot be taken apart, so the batch must run at once. The argument says where."""


class Missing(Stop):
    """A stage needs what another stage has. The argument is the set of those things."""


class TimeMesh(DeviceMesh):
    """A mesh with a last axis of microbatches, as one of them sees it. The other axes keep their numbers."""

    _time: int
    _timeless: DeviceMesh

    def __new__(cls, base: DeviceMesh, microbatches: int, index: int) -> "TimeMesh":
        known = base._world.state.setdefault(TimeMesh, {})
        if (base, microbatches, index) not in known:
            self = known[base, microbatches, index] = object.__new__(cls)
            self.device_type, self._world, self._groups = base.device_type, base._world, {}
            self.shape, self.ndim, self._time = (*base.shape, microbatches), base.ndim + 1, base.ndim
            self.mesh_dim_names = (*(base.mesh_dim_names or ()), "microbatch")
            self._coordinate = (*base._inside(), index)
            self._ranks = (*base._ranks, -1 - index)  # so that it equals no other mesh
            self._timeless, self._process_groups, self._flattened = base, {}, {}
        return known[base, microbatches, index]

    @property
    def _base(self) -> DeviceMesh:
        return self._timeless

    def __repr__(self) -> str:
        return f"microbatch {self._inside()[-1]} of {self._timeless}"

    def __reduce__(self) -> NoReturn:
        raise ShardwiseError(EXPIRED)

    def _group(self, axes: tuple[int, ...]) -> Group:
        if self._time in axes:
            raise Crossing(EXPIRED)
        return self._base._group(axes)

    def _total(self, shard: Tensor, op: str) -> Tensor:
        watch = active_watch()
        if watch is None or watch.mesh is not self:
            raise Crossing(EXPIRED)
        return watch.total(shard, op)


def is_timed(value: Any) -> bool:
    """Whether the microbatches hold different shards or terms of `value`."""
    if type(value) is not DTensor or (time := value._layout.mesh._time) is None:
        return False
    return time in value._layout.homes or time in value._layout.partial


def on_mesh(layout: Layout, mesh: DeviceMesh) -> Layout:
    """`layout` on a mesh whose axes have the same numbers."""
    return Layout(mesh, layout.shape, layout.shardings, layout.partial, layout.strides)


def alias(tensor: DTensor, mesh: DeviceMesh) -> DTensor:
    """The same shard as a DTensor on such a mesh."""
    result = wrap(tensor._local, on_mesh(tensor._layout, mesh))
    if tensor._mirror is not None or tensor._recipe is not None:
        result._mirror, result._recipe = tensor._mirror, tensor._recipe
    return result


class Site(NamedTuple):
    """The place in the user's code that the running op was called from."""

    code: CodeType
    offset: int
    line: int

    @classmethod
    def here(cls) -> "Site":
        frame = sys._getframe(1)
        while frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] in ("shardwise", torch.__name__):
            frame = frame.f_back
        return cls(frame.f_code, frame.f_lasti, frame.f_lineno)

    def __str__(self) -> str:
        return f"{self.code.co_filename}:{self.line}"
