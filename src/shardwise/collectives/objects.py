"""Calls on any Python value. Values travel as pickles, between ranks that trust each other."""

import io
import pickle
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from shardwise.collectives.groups import GroupLike, member, resolve
from shardwise.collectives.operands import check_tensor, dense
from shardwise.collectives.work import Work
from shardwise.runtime.pickling import ValuePickler, dump_outline, load_outline
from shardwise.runtime.world import current
from shardwise.transport.group import Group


def send(tree: Any, dst: int, *, group: GroupLike = None) -> None:
    """Sends any nest of containers, tensors and other values to rank `dst`. Tensors arrive detached."""
    members = resolve(group)
    dst = member(members, dst, "dst")
    with _sending():  # the transport moves the tensors, which saves a copy
        outline, tensors = dump_outline(tree, lambda tensor: (check_tensor(tensor, "Each tensor"), None))
    tensors = [dense(tensor.detach()) for tensor in tensors]
    specs = [(tuple(tensor.shape), tensor.dtype, tensor.is_cpu) for tensor in tensors]
    members.send(pickle.dumps((specs, outline)), tensors, dst)


def recv(src: int, *, group: GroupLike = None) -> Any:
    """Gives the next value that rank `src` sent to this rank on this group."""
    members = resolve(group)
    src = member(members, src, "src")
    outline = b""
    tensors: list[Tensor] = []

    def allocate(header: bytes) -> Sequence[Tensor]:
        nonlocal outline
        specs, outline = pickle.loads(header)
        for shape, dtype, on_cpu in specs:
            tensors.append(torch.empty(shape, dtype=dtype, device="cpu" if on_cpu else current().device))
        return tensors

    members.recv(src, allocate)
    return load_outline(outline, lambda index, _: tensors[index])


def barrier(tag: Hashable = None, *, group: GroupLike = None, async_op: bool = False) -> Work | None:
    """Returns once every rank has called it with the same `tag`."""
    members, note = resolve(group), tag if tag is None or type(tag) is str else repr(tag)
    if async_op:
        return Work(members.start_barrier(note))
    members.barrier(note)
    return None


def all_gather_object(obj: Any, *, group: GroupLike = None) -> list[Any]:
    """Gives a copy of every rank's `obj`, in rank order. Tensors arrive detached, on the CPU."""
    return exchange_values(resolve(group), obj, "all_gather_object")


def exchange_values(members: Group, value: Any, name: str, note: Hashable = None) -> list[Any]:
    """Every member's `value`, in a call that errors and logs know as `name`."""
    data = io.BytesIO()
    with _sending():
        ValuePickler(data).dump(value)
    return [pickle.loads(answer) for answer in members.exchange(data.getvalue(), name, note)]


@contextmanager
def _sending() -> Iterator[None]:
    try:
        yield
    except (pickle.PicklingError, TypeError) as error:
        raise TypeError(f"This value cannot be sent: {error}") from error
