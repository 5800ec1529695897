"""A stage's results as plain tensors and a note, from which the next stage makes its arguments."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from shardwise import trees
from shardwise.mesh import DeviceMesh
from shardwise.pipelining.executor import Message
from shardwise.tensor.dtensor import DTensor, wrap
from shardwise.tensor.layout import Layout

MeshLike = Callable[..., DeviceMesh]
"""Gives this rank's mesh of some axis names and a shape."""


@dataclasses.dataclass(frozen=True)
class _Sent:
    """Stands for a message's tensor. For a DTensor it also has the layout, in a form that another mesh can take."""

    _is_tree_leaf = True
    index: int
    mesh: tuple[Any, ...] | None = None  # its ranks, names and shape, and the sender's place
    layout: tuple[Any, ...] = ()


def packed(output: Any, meshes: dict[Any, DeviceMesh]) -> Message:
    """`meshes` collects the meshes that are met, for a later stage on this rank."""
    tensors: list[Tensor] = []

    def pack(_: trees.Path, leaf: Any) -> Any:
        if not isinstance(leaf, Tensor):
            return leaf
        sent = _Sent(len(tensors))
        if isinstance(leaf, DTensor):  # the shard travels as it is, and so does the gradient that autograd holds
            if leaf._mirror is not None:
                leaf._mirror.refresh()
            layout, leaf = leaf._layout, leaf._local
            mesh = (layout.mesh._ranks, layout.mesh.mesh_dim_names, layout.mesh.shape, layout.mesh._coordinate)
            meshes[mesh] = layout.mesh
            sent = _Sent(sent.index, mesh, (tuple(layout.shape), layout.shardings, layout.partial))
        tensors.append(leaf)
        return sent

    return Message(trees.map_leaves(pack, tuple(output) if type(output) in (tuple, list) else (output,)), tensors)


def unpacked(note: Any, tensors: Sequence[Tensor], mesh_like: MeshLike, meshes: dict[Any, DeviceMesh]) -> Any:
    def unpack(_: trees.Path, leaf: Any) -> Any:
        if not isinstance(leaf, _Sent):
            return leaf
        if leaf.mesh is None:
            return tensors[leaf.index]
        if leaf.mesh not in meshes:
            mesh = meshes[leaf.mesh] = mesh_like(*leaf.mesh[1:3])
            if mesh._coordinate != leaf.mesh[3]:
                raise ValueError(
                    f"This rank is at {mesh._coordinate} of {mesh}, but is sent the shard of {leaf.mesh[3]}. "
                    "Take the pipeline's group and the stages' meshes from the axes of one mesh."
                )
        return wrap(tensors[leaf.index], Layout(meshes[leaf.mesh], *leaf.layout))

    return trees.map_leaves(unpack, note)
