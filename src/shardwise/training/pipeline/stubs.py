"""Stands between a model and its blocks for the length of one forward."""

import io
import pickle
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import cloudpickle
import torch
from torch import Tensor, nn

from shardwise.mesh import DeviceMesh
from shardwise.tensor.dtensor import DTensor, wrap
from shardwise.tensor.layout import Layout
from shardwise.training.models.blocks import Block

Visit = Callable[[Block, tuple[Any, ...], dict[str, Any]], Any]


class Stubs:
    """A stub for each block of a model."""

    def __init__(self, blocks: Sequence[Block]) -> None:
        self.visit: Visit | None = None
        self._stubs = [(block, _Stub(block, self)) for block in blocks]

    @contextmanager
    def diverting(self, visit: Visit) -> Iterator[None]:
        """Meanwhile, the model's calls of its blocks go to `visit`."""
        for block, stub in self._stubs:
            block.parent._modules[block.key] = stub
        self.visit = visit
        try:
            yield
        finally:
            self.visit = None
            for block, _ in self._stubs:
                block.parent._modules[block.key] = block.module


class _Stub(nn.Module):
    """Shows the block's class, attributes and members, since models read those to decide how to call it."""

    def __init__(self, block: Block, owner: Stubs) -> None:
        vars(self).update(_stubbed=block, _stubs=owner)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stubbed.module, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._stubbed.module, name, value)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._stubbed.module)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        visit = self._stubs.visit
        if visit is None:  # activation checkpointing kept the stub, and calls it again in backward
            return self._stubbed.module(*args, **kwargs)
        return visit(self._stubbed, args, kwargs)

    __call__ = forward


class Parcel(NamedTuple):
    outline: bytes  # a pickle, in which each tensor is only described
    tensors: list[Tensor]  # of a DTensor, the local shard, still in its graph


def pack(value: Any) -> Parcel:
    file = io.BytesIO()
    packer = _Packer(file)
    packer.dump(value)
    return Parcel(file.getvalue(), packer.tensors)


def unpack(outline: bytes, tensors: Sequence[Tensor] | None, mesh: DeviceMesh | None = None) -> Any:
    """The value again, with its DTensors on `mesh`. Without `tensors`, zeros of the right shapes stand in."""
    return _Unpacker(outline, tensors, mesh).load()


class _Packer(cloudpickle.Pickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.tensors: list[Tensor] = []
        self._places: dict[int, int] = {}

    def persistent_id(self, value: Any) -> tuple[Any, ...] | None:
        if not isinstance(value, Tensor):
            return None
        cut = None
        if isinstance(value, DTensor):
            layout, value = value._layout, value._local
            cut = (tuple(layout.shape), layout.shardings, layout.partial, layout.strides)
        place = self._places.setdefault(id(value), len(self.tensors))
        if place == len(self.tensors):
            self.tensors.append(value)
        return place, tuple(value.shape), value.dtype, value.device.type, cut


class _Unpacker(pickle.Unpickler):
    def __init__(self, outline: bytes, tensors: Sequence[Tensor] | None, mesh: DeviceMesh | None) -> None:
        super().__init__(io.BytesIO(outline))
        self._tensors = tensors
        self._mesh = mesh

    def persistent_load(self, description: tuple[Any, ...]) -> Tensor:
        place, shape, dtype, device, cut = description
        local = torch.zeros(shape, dtype=dtype, device=device) if self._tensors is None else self._tensors[place]
        if cut is None:
            return local
        assert self._mesh is not None
        return wrap(local, Layout(self._mesh, *cut))
