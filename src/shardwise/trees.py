"""Nests of tuples, lists, mappings and dataclasses. Unlike pytrees, their types need not be registered."""

import copy
import dataclasses
from collections import UserDict
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import numpy
import torch

from shardwise._torch.pytree import tree_flatten, tree_unflatten

Path = tuple[Hashable, ...]


def is_keyed(node: Any) -> bool:
    """Whether `node`'s children have names rather than places."""
    return isinstance(node, Mapping) or (dataclasses.is_dataclass(node) and not isinstance(node, type))


def is_block_mask(node: Any) -> bool:
    """Whether `node` is a mask for flex attention, which is slow to import. Its tensors mean nothing on their own."""
    return type(node).__name__ == "BlockMask" and hasattr(node, "mask_mod")


def children(node: Any) -> dict[Any, Any] | None:
    """The values directly inside `node`, by key or index. None for a leaf."""
    if isinstance(node, torch.Tensor | torch.Size) or hasattr(type(node), "_is_tree_leaf") or is_block_mask(node):
        return None
    if isinstance(node, Mapping):
        return dict(node.items())
    if is_keyed(node):
        names = [field.name for field in dataclasses.fields(node)]
        return {name: getattr(node, name) for name in names if hasattr(node, name)}
    if isinstance(node, tuple | list):
        return dict(enumerate(node))
    values, structure = tree_flatten(node)
    return None if structure.is_leaf() else dict(enumerate(values))


def leaves(tree: Any, path: Path = ()) -> dict[Path, Any]:
    """Every leaf by the keys that lead to it."""
    inside = children(tree)
    if inside is None:
        return {path: tree}
    return {where: leaf for key, child in inside.items() for where, leaf in leaves(child, (*path, key)).items()}


def map_leaves(function: Callable[[Path, Any], Any], tree: Any, path: Path = ()) -> Any:
    """A copy of `tree` that holds `function(path, leaf)` in place of each leaf."""
    inside = children(tree)
    if inside is None:
        return function(path, tree)
    return rebuild(tree, {key: map_leaves(function, child, (*path, key)) for key, child in inside.items()})


def equal(first: Any, second: Any) -> bool:
    """Whether two leaves hold the same value. NaN equals NaN."""
    if first is second:
        return True
    if isinstance(first, torch.Tensor) and isinstance(second, torch.Tensor):
        return first.shape == second.shape and bool(((first == second) | (first.isnan() & second.isnan())).all())
    if isinstance(first, torch.Tensor) or isinstance(second, torch.Tensor):
        return False
    if isinstance(first, numpy.ndarray) or isinstance(second, numpy.ndarray):
        return numpy.array_equal(first, second)
    return bool(first == second or (first != first and second != second))


def spell(root: str, path: Path) -> str:
    """A path as a user would write it, such as kwargs['mask'][0]."""
    return root + "".join(f"[{key!r}]" for key in path)


def rebuild(node: Any, inside: dict[Any, Any]) -> Any:
    """A container like `node` whose children are `inside`."""
    if isinstance(node, Mapping) and not isinstance(node, dict):
        # Built anew where possible, since a tokenizer's BatchEncoding keeps more about each sample than its items.
        try:
            return type(node)(inside)  # type: ignore[call-arg]
        except TypeError:
            if not isinstance(node, UserDict):
                return inside
    if is_keyed(node):
        # Copied rather than constructed, so that no __post_init__ changes the values a second time.
        rebuilt = copy.copy(node)
        for key, value in inside.items():
            if isinstance(node, Mapping):
                rebuilt[key] = value
            else:
                object.__setattr__(rebuilt, key, value)
        return rebuilt
    if isinstance(node, tuple | list):
        return getattr(type(node), "_make", type(node))(list(inside.values()))
    return tree_unflatten(inside.values(), tree_flatten(node)[1])
