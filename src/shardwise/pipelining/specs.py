"""Chunk specs, which say along which dim each tensor of a nest is split."""

import dataclasses
import operator
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from shardwise import trees
from shardwise.tensor.placements import Placement, Replicate
from shardwise.trees import Path


class MismatchError(ValueError, AssertionError):
    """Chunks and specs do not fit together. Code written for PyTorch or Paddle may catch either type."""


@dataclasses.dataclass(frozen=True, repr=False)
class TensorChunkSpec:
    """Split a tensor along `split_dim`."""

    _is_tree_leaf = True
    split_dim: int

    def __init__(self, dim: int | None = None, *, split_dim: int | None = None, split_axis: int | None = None) -> None:
        given = [value for value in (dim, split_dim, split_axis) if value is not None]
        if len(given) != 1 or not hasattr(given[0], "__index__"):
            raise TypeError(f"TensorChunkSpec takes one integer, the dim to split, but got {given}.")
        object.__setattr__(self, "split_dim", operator.index(given[0]))

    @property
    def split_axis(self) -> int:
        """Paddle's name for `split_dim`."""
        return self.split_dim

    @staticmethod
    def from_tuple(chunk_dims: Sequence[Any]) -> Any:
        """The specs for positional arguments, from their dims. None stays, and means "do not split"."""
        return _from_dims(chunk_dims)

    @staticmethod
    def from_dict(chunk_dims: Mapping[str, Any]) -> Any:
        """The specs for keyword arguments, from their dims."""
        return _from_dims(chunk_dims)

    def __repr__(self) -> str:
        return f"TensorChunkSpec({self.split_dim})"


def _from_dims(dims: Any) -> Any:
    return trees.map_leaves(lambda _, dim: None if dim is None else TensorChunkSpec(dim), dims)


def dims_by_path(tree: Any, spec: Any, name: str) -> dict[Path, int | None]:
    """The dim to split for each leaf of `tree`, or None for a leaf that stays whole. With no spec, it is dim 0."""
    specs = _match(tree, TensorChunkSpec(0) if spec is None else _plain(spec), (), name)
    return {path: _dim(leaf, specs[path], trees.spell(name, path)) for path, leaf in trees.leaves(tree).items()}


def _dim(leaf: Any, spec: Any, name: str) -> int | None:
    shape = leaf.shape if isinstance(leaf, Tensor) else ()
    if trees.is_block_mask(leaf) and leaf.shape[0] > 1:
        shape = leaf.shape[:1]
    if spec is None or not shape:
        return None
    if not isinstance(spec, TensorChunkSpec):
        raise TypeError(f"The chunk spec of {name} is {spec!r}. Use TensorChunkSpec(dim), sw.Replicate() or None.")
    if not -len(shape) <= spec.split_dim < len(shape):
        raise ValueError(f"{name} of shape {list(leaf.shape)} has no dim {spec.split_dim} to split. Change its spec.")
    return spec.split_dim % len(shape)


def _plain(spec: Any) -> Any:
    """`spec` in plain dicts and lists, with None for Replicate(). A placement is a dataclass, but no nest."""
    if spec is Replicate or isinstance(spec, Replicate):
        return None
    if isinstance(spec, Placement):
        return repr(spec)
    inside = trees.children(spec)
    if inside is None:
        return spec
    inside = {key: _plain(child) for key, child in inside.items()}
    return inside if trees.is_keyed(spec) else list(inside.values())


def _match(tree: Any, spec: Any, path: Path, name: str) -> dict[Path, Any]:
    """One spec serves a whole nest, keys match keys, and beyond that only the number of leaves has to agree."""
    paths, specs = list(trees.leaves(tree, path)), list(trees.leaves(spec).values())
    if not isinstance(spec, dict | list):
        return dict.fromkeys(paths, spec)
    values = trees.children(tree) or {}
    if trees.is_keyed(tree) and isinstance(spec, dict):
        if values.keys() != spec.keys():
            raise MismatchError(
                f"{trees.spell(name, path)} has the keys {list(values)}, but its chunk spec has {list(spec)}. "
                "Give one spec for each key."
            )
    elif not _line_up(tree, spec):
        if len(paths) != len(specs):
            raise MismatchError(
                f"{trees.spell(name, path)} holds {len(paths)} values, but its chunk spec holds {len(specs)}. "
                "Give one spec for each value."
            )
        # Look through a wrapper that only one side has, since there may be keys to match inside it.
        if isinstance(spec, list) and len(spec) == 1:
            return _match(tree, spec[0], path, name)
        if len(values) != 1:
            return dict(zip(paths, specs, strict=True))
        spec = dict.fromkeys(values, spec)
    found: dict[Path, Any] = {}
    for key, value in values.items():
        found |= _match(value, spec[key], (*path, key), name)
    return found


def _line_up(tree: Any, spec: Any) -> bool:
    """Whether both are sequences whose items belong together one by one."""
    if not isinstance(tree, tuple | list) or not isinstance(spec, list) or len(tree) != len(spec):
        return False
    in_tree, in_spec = ([len(trees.leaves(item)) for item in items] for items in (tree, spec))
    return in_tree == in_spec or sum(in_tree) != sum(in_spec)
