"""Takes any value apart into its plain tensors and an outline of the rest, so that it can go to another stage."""

import io
import pickle
from collections.abc import Sequence
from typing import Any, NamedTuple

import cloudpickle
import torch
from torch import Tensor

from shardwise.mesh import DeviceMesh
from shardwise.tensor.dtensor import DTensor, wrap
from shardwise.tensor.layout import Layout


class Parcel(NamedTuple):
    outline: bytes  # a pickle, in which each tensor is only described
    tensors: list[Tensor]  # of a DTensor, the local piece, still in its graph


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
            cut = (tuple(layout.shape), layout.cuts, layout.partial, layout.strides)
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
