"""Reads the autograd nodes of matrix products and table lookups, whose weight gradient can be added where it lies."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import Node

from shardwise._torch.graphs import is_leaf

Edges = Sequence[tuple[Any, int]]
_nodes: Any = torch._C._functions
unsafe_view = torch.ops.aten._unsafe_view.default  # reshapes a new tensor, without making it a view to autograd


class Use(NamedTuple):
    """A node's use of a weight, to which its last edge leads."""

    weight: Tensor
    operand: Tensor  # what the weight met: the other matrix, or the indices
    transposed: bool = False
    padding: int | None = None  # the row of a table that gets no gradient


class AddsInPlace(torch.autograd.Function):
    """Its last input is a weight. If its node is given that leaf as `adds_to`, backward itself adds to its `.grad`.

    It may instead call the node's `hand_over` with a `Use` and the gradient, so that the product can be put off.
    """


def private_alias(weight: Tensor) -> Tensor:
    """`weight` behind a node that nobody else can hook, and which is therefore no obstacle to adding in place."""
    alias = weight[...]
    node: Any = alias.grad_fn
    if node is not None:
        node.metadata[private_alias] = True
    return alias


def _behind_alias(node: Any) -> Any:
    is_private = type(node) is _nodes.AliasBackward0 and private_alias in node.metadata
    return node.next_functions[0][0] if is_private else node


def weight_added_by(node: Any, edges: Edges) -> Tensor | None:
    """The leaf that the node of an `AddsInPlace` could add to."""
    child = _behind_alias(edges[-1][0])
    return child.variable if is_leaf(child) and not _has_hooks(child) else None


def _product(node: Any, edges: Edges) -> Use | None:
    with_bias = type(node) is _nodes.AddmmBackward0
    child = edges[-1][0]
    transposed = type(child) is _nodes.TBackward0
    if transposed:
        if _has_hooks(child):
            return None
        child = _behind_alias(child.next_functions[0][0])
    if not is_leaf(child) or _has_hooks(child) or (with_bias and node._saved_alpha != 1):
        return None
    if (node._raw_saved_mat1 if with_bias else node._raw_saved_self).unpack_hook is not None:
        return None  # reading it might recompute a block, or communicate
    if transposed and not is_unwatched(node._saved_mat2):
        return None
    return Use(child.variable, node._saved_mat1 if with_bias else node._saved_self, transposed)


def _lookup(node: Any, edges: Edges) -> Use | None:
    child = edges[0][0]
    plain = not (node._saved_sparse or node._saved_scale_grad_by_freq) and node._raw_saved_indices.unpack_hook is None
    if not plain or not is_leaf(child) or _has_hooks(child):
        return None
    padding = node._saved_padding_idx  # -1 for none, which reads as an unsigned number
    return Use(child.variable, node._saved_indices, padding=padding if 0 <= padding < len(child.variable) else None)


USE_IN: dict[type[Node], Callable[[Any, Edges], Use | None]] = {
    _nodes.MmBackward0: _product,
    _nodes.AddmmBackward0: _product,
    _nodes.EmbeddingBackward0: _lookup,
}


def _has_hooks(node: Node) -> bool:
    """A node shows its hooks only to one who registers another."""
    found = False
    for probe in (node.register_hook(print), node.register_prehook(print)):
        hooks: Any = probe.hooks_dict_ref()
        del hooks[probe.id]
        found = found or bool(hooks)
    return found


def is_unwatched(tensor: Tensor | None) -> bool:
    """Whether it is sure that no hook waits for this tensor's gradient."""
    return tensor is not None and not tensor._backward_hooks and not tensor.retains_grad


def takes_gradient_quietly(leaf: Tensor) -> bool:
    """Whether adding to `.grad` is all that autograd would do for a parameter's shard, which has one hook of ours."""
    return (
        not leaf._backward_hooks and len(leaf._post_accumulate_grad_hooks or ()) <= 1 and leaf.grad_dtype == leaf.dtype
    )


def with_memory(gradient: Tensor) -> Tensor:
    """Some ops give a gradient that is sparse, or zeros without storage."""
    return gradient.new_zeros(gradient.shape) if gradient._is_zerotensor() else gradient.detach().to_dense()


def hook_alone(node: Node, hook: Callable[..., None]) -> bool:
    """Registers `hook`, and tells whether nothing else waits for the gradients that `node` makes."""
    return len(node.register_hook(hook).hooks_dict_ref() or ()) == 1
