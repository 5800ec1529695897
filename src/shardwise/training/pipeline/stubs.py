"""Stands between a model and its blocks for the length of one forward."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from shardwise.mesh import DeviceMesh
from shardwise.runtime.pickling import dump_outline, load_outline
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


class PackedOutput(NamedTuple):
    outline: bytes  # a pickle, in which each tensor is only described
    tensors: list[Tensor]  # of a DTensor, the local shard, still in its graph


def pack(value: Any) -> PackedOutput:
    return PackedOutput(*dump_outline(value, _describe))


def unpack(outline: bytes, tensors: Sequence[Tensor] | None, mesh: DeviceMesh | None = None) -> Any:
    """The value again, with its DTensors on `mesh`. Without `tensors`, zeros of the right shapes stand in."""

    def rebuild(index: int, description: tuple[Any, ...]) -> Tensor:
        shape, dtype, device, sharding = description
        local = torch.zeros(shape, dtype=dtype, device=device) if tensors is None else tensors[index]
        if sharding is None:
            return local
        assert mesh is not None
        return wrap(local, Layout(mesh, *sharding))

    return load_outline(outline, rebuild)


def _describe(tensor: Tensor) -> tuple[Tensor, tuple[Any, ...]]:
    sharding = None
    if isinstance(tensor, DTensor):
        layout, tensor = tensor._layout, tensor._local
        sharding = (tuple(layout.shape), layout.shardings, layout.partial, layout.strides)
    return tensor, (tuple(tensor.shape), tensor.dtype, tensor.device.type, sharding)
