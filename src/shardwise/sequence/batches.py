"""Turns ranks that each loaded their own samples into ranks that each hold a part of every sample."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from shardwise import collectives, trees
from shardwise.collectives.groups import GroupLike, resolve


def exchange_batch(batch: Any, seq_dims: Any, *, group: GroupLike = None) -> Any:
    """Gives every rank all the ranks' samples, in rank order, and its own part of the sequence.

    The length is split as `torch.chunk` splits it, so it need not divide. Ranks may have different numbers of samples.
    A list of strings, which is how a data loader gives captions, is joined too, and other values stay as they are.

    Args:
        batch: A tensor, or any nest of mappings, lists, tuples and dataclasses. Samples lie along dim 0.
        seq_dims: The same structure, with each tensor's length dim, or None for one that every rank needs whole. A dim
            or None in place of a container stands for everything in it.
        group: The ranks that share each sequence.
    """
    members = resolve(group)
    _mapped(_check, batch, seq_dims, "batch")  # a mistake shows before anything is sent
    if members.size == 1:
        return batch

    def exchange(leaf: Any, dim: int | None, _: str) -> Any:
        if _is_text(leaf):
            return type(leaf)(text for texts in collectives.all_gather_object(leaf, group=members) for text in texts)
        if not isinstance(leaf, Tensor):
            return leaf
        if dim is None:
            return collectives.all_gather(leaf, group=members)
        return collectives.all_to_all(leaf, scatter_dim=dim % leaf.ndim, gather_dim=0, group=members)

    return _mapped(exchange, batch, seq_dims, "batch")


def check_length_dim(dim: Any, tensor: Tensor, name: str) -> None:
    if type(dim) is not int:
        raise TypeError(f"seq_dims gives {dim!r} for {name}. Give the number of its length dim, or None.")
    if not -tensor.ndim <= dim < tensor.ndim or dim % tensor.ndim == 0:
        raise ValueError(
            f"seq_dims gives dim {dim} for {name}, which has shape {list(tensor.shape)} and its samples along dim 0. "
            "Name one of its later dims, or None to leave it whole."
        )


def _check(leaf: Any, dim: Any, name: str) -> Any:
    if dim is not None and isinstance(leaf, Tensor):
        check_length_dim(dim, leaf, name)
    return leaf


def _is_text(node: Any) -> bool:
    return type(node) in (list, tuple) and bool(node) and all(isinstance(each, str) for each in node)


def _children(node: Any) -> dict[Any, Any] | None:
    nested = trees.is_keyed(node) or (isinstance(node, list | tuple) and not _is_text(node))
    return trees.children(node) if nested else None


def _mapped(function: Callable[[Any, Any, str], Any], node: Any, dims: Any, name: str) -> Any:
    """`node` with `function(leaf, its dim, its name)` for each leaf."""
    inside, given = _children(node), _children(dims)
    if inside is None:
        return function(node, dims, name)
    given = dict.fromkeys(inside, dims) if given is None else given
    missing = [key for key in inside if key not in given and isinstance(inside[key], Tensor)]
    if missing or not given.keys() <= inside.keys():
        raise ValueError(
            f"{name} has the entries {list(inside)}, but seq_dims has {list(given)} there. "
            "Give each tensor its length dim, or None if every rank needs it whole."
        )
    # Ranks may have built their mappings in different orders, and must still make the same calls.
    done = {key: _mapped(function, inside[key], given.get(key), f"{name}[{key!r}]") for key in sorted(inside, key=repr)}
    return trees.rebuild(node, {key: done[key] for key in inside})
