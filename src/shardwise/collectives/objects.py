"""Calls on any Python value. Values travel as pickles, between ranks that trust each other."""

import io
import pickle
from collections.abc import Hashable, Sequence
from typing import Any

import cloudpickle
import torch
from torch import Tensor

from shardwise.collectives.groups import GroupLike, member, resolve
from shardwise.collectives.operands import check_tensor, dense
from shardwise.runtime.launcher.pickling import ValuePickler
from shardwise.runtime.world import current
from shardwise.transport.group import Group


def send(tree: Any, dst: int, *, group: GroupLike = None) -> None:
    """Sends any nest of containers, tensors and other values to rank `dst`. Tensors arrive detached."""
    members = resolve(group)
    dst = member(members, dst, "dst")
    body = io.BytesIO()
    pickler = _Pickler(body)
    _dump(pickler, tree)
    tensors = [dense(tensor.detach()) for tensor in pickler.tensors]
    specs = [(tuple(tensor.shape), tensor.dtype, tensor.is_cpu) for tensor in tensors]
    members.send(pickle.dumps((specs, body.getvalue())), tensors, dst)


def recv(src: int, *, group: GroupLike = None) -> Any:
    """Gives the next value that rank `src` sent to this rank on this group."""
    members = resolve(group)
    src = member(members, src, "src")
    body = io.BytesIO()
    tensors: list[Tensor] = []

    def allocate(header: bytes) -> Sequence[Tensor]:
        specs, pickled = pickle.loads(header)
        body.write(pickled)
        for shape, dtype, on_cpu in specs:
            tensors.append(torch.empty(shape, dtype=dtype, device="cpu" if on_cpu else current().device))
        return tensors

    members.recv(src, allocate)
    body.seek(0)
    return _Unpickler(body, tensors).load()


def barrier(tag: Hashable = None, *, group: GroupLike = None) -> None:
    """Returns once every rank has called it with the same `tag`."""
    resolve(group).barrier(tag if tag is None or type(tag) is str else repr(tag))


def all_gather_object(obj: Any, *, group: GroupLike = None) -> list[Any]:
    """Gives a copy of every rank's `obj`, in rank order. Tensors arrive detached, on the CPU."""
    return exchange_values(resolve(group), obj, "all_gather_object")


def exchange_values(members: Group, value: Any, name: str, note: Hashable = None) -> list[Any]:
    """Every member's `value`, in a call that errors and logs know as `name`."""
    data = io.BytesIO()
    _dump(ValuePickler(data), value)
    return [pickle.loads(answer) for answer in members.exchange(data.getvalue(), name, note)]


def _dump(pickler: cloudpickle.Pickler, value: Any) -> None:
    try:
        pickler.dump(value)
    except (pickle.PicklingError, TypeError) as error:
        raise TypeError(f"This value cannot be sent: {error}") from error


class _Pickler(cloudpickle.Pickler):
    """Leaves tensors out of the pickle, so that the transport moves them without another copy."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.tensors: list[Tensor] = []
        self._places: dict[int, int] = {}

    def persistent_id(self, value: Any) -> int | None:
        if not isinstance(value, Tensor):
            return None
        if id(value) not in self._places:
            self._places[id(value)] = len(self.tensors)
            self.tensors.append(check_tensor(value, "Each tensor"))
        return self._places[id(value)]


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: io.BytesIO, tensors: Sequence[Tensor]) -> None:
        super().__init__(file)
        self._tensors = tensors

    def persistent_load(self, place: int) -> Tensor:
        return self._tensors[place]
