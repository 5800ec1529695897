"""Stands between a model and its blocks for the length of one forward."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from shardwise.mesh import DeviceMesh
from shardwise.runtime.pickling import dump_outline, load_outline
from shardwise.tensor.dtensor import DTensor, wrap
from shardwise.tensor.layout import Layout
from shardwise.training.microbatching.taint import Taint, mark
from shardwise.training.models.blocks import Block

Visit = Callable[[Block, tuple[Any, ...], dict[str, Any]], Any]


class Source(NamedTuple):
    """Where a value comes from, the batch apart."""

    # A "weight"; a call's "output"; its "side" effects; what left it in a "hidden" way; or a stage's "cache".
    kind: str
    number: int  # of the entry, the call or the stage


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

    def __delattr__(self, name: str) -> None:
        delattr(self._stubbed.module, name)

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


def pack(
    value: Any, check: Callable[[Tensor], None] | None = None, known: Mapping[int, Any] | None = None
) -> PackedOutput:
    """`check` sees each tensor first. Objects that are `known`, by id, are only named."""

    def describe(tensor: Tensor) -> tuple[Tensor, tuple[Any, ...]]:
        if check is not None:
            check(tensor)
        sharding = None
        if isinstance(tensor, DTensor):
            layout, tensor = tensor._layout, tensor._local
            sharding = (tuple(layout.shape), layout.shardings, layout.partial, layout.strides, layout.mesh.shape)
        return tensor, (tuple(tensor.shape), tensor.dtype, tensor.device.type, sharding)

    return PackedOutput(*dump_outline(value, describe, known))


def unpack(
    outline: bytes,
    tensors: Sequence[Tensor] | Taint,
    meshes: Sequence[DeviceMesh] = (),
    known: Mapping[Any, Any] | None = None,
) -> Any:
    """The value again, with each DTensor on the one of `meshes` that has its mesh's shape.

    With a taint in place of the tensors, marked zeros stand in for them.
    """

    def rebuild(index: int, description: tuple[Any, ...]) -> Tensor:
        shape, dtype, device, sharding = description
        tensor = torch.zeros(shape, dtype=dtype, device=device) if isinstance(tensors, Taint) else tensors[index]
        if sharding is not None:
            *layout, grid = sharding
            tensor = wrap(tensor, Layout(next(mesh for mesh in meshes if mesh.shape == grid), *layout))
        return mark(tensor, tensors) if isinstance(tensors, Taint) else tensor

    return load_outline(outline, rebuild, known)
