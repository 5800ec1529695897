"""Adds the gradients of matrices and tables to `.grad` where it lies, now or later.

For each use of a weight, autograd makes a new gradient of the weight's whole size, and then adds it to the earlier
ones. With small microbatches, or a large vocabulary, that takes about as long as the arithmetic. So backward is told
to leave those weights out, and each use is one `addmm_` or `index_add_` on the gradient that its node was given.
Nothing here communicates or changes the order of the other nodes, so the ranks need not find the same products.
"""

from collections.abc import Container, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, Node, get_gradient_edge

from shardwise._torch import graphs, onednn
from shardwise._torch.products import (
    USE_IN,
    AddsInPlace,
    Use,
    hook_alone,
    takes_gradient_quietly,
    weight_added_by,
    with_memory,
)
from shardwise._torch.saving import write_count


class Products:
    """The uses of `weights`, which are given by id, in the graph behind `outputs`."""

    def __init__(self, outputs: Sequence[Tensor], weights: Container[int]) -> None:
        self._products: dict[Node, _Product] = {}
        self._adding: dict[Any, Tensor] = {}  # nodes of ours that add to a weight's gradient themselves
        self._leaves: dict[int, Any] = {}  # the accumulators of those that are left to autograd, by the leaf's id
        self._deferred: list[_Product] = []
        stack: list[Any] = list(dict.fromkeys(get_gradient_edge(output).node for output in outputs))
        seen, harmless = {None, *stack}, set()
        for node in stack:
            kind: Any = type(node)
            edges = node.next_functions
            if kind in USE_IN:
                use = USE_IN[kind](node, edges)
                if use is not None and id(use.weight) in weights and _fits(use):
                    product = _Product(use)
                    if hook_alone(node, product.take):
                        self._products[node] = product
                        edges = edges[:-1]
            elif kind not in harmless and issubclass(graphs.function_of(kind), AddsInPlace):
                weight = weight_added_by(node, edges)
                if weight is not None and id(weight) in weights and _takes_sums(weight):
                    self._adding[node], edges = weight, edges[:-1]
            elif kind not in harmless:
                if graphs.is_leaf(node):
                    self._leaves[id(node.variable)] = node
                elif graphs.may_need_whole_backward(kind):
                    self._products, self._adding = {}, {}
                    return
                else:
                    harmless.add(kind)
            for child, _ in edges:
                if child not in seen:
                    seen.add(child)
                    stack.append(child)
        self._products = {node: each for node, each in self._products.items() if id(each.weight) not in self._leaves}
        self._adding = {node: weight for node, weight in self._adding.items() if id(weight) not in self._leaves}

    def __bool__(self) -> bool:
        return bool(self._products or self._adding)

    def outweigh(self, inputs: Sequence[Tensor]) -> bool:
        """Whether these weights are most of the leaves other than `inputs`."""
        others = self._leaves.keys() - map(id, inputs)
        weights = [*(product.weight for product in self._products.values()), *self._adding.values()]
        own = {id(weight): weight.numel() for weight in weights}
        return sum(own.values()) > sum(self._leaves[key].variable.numel() for key in others)

    def backward(self, outputs: Sequence[Tensor], gradients: Sequence[Tensor], defer: bool) -> None:
        """A whole backward, but with `defer` the products wait for `finish`."""
        products, adding, leaves = self._products, self._adding, list(self._leaves.values())
        self._products, self._adding, self._leaves = {}, {}, {}
        uses = list(products.values())

        def hand_over(use: Use, gradient: Tensor) -> None:
            uses.append(product := _Product(use))
            product.begin(defer)
            product.take(None, [gradient])

        for node, weight in adding.items():
            node.adds_to, node.hand_over = weight, hand_over
        for product in uses:
            product.begin(defer)
        wanted: list[Any] = [GradientEdge(node, 0) for node in (*leaves, *products, *adding)]
        try:
            torch.autograd.backward(outputs, gradients, inputs=wanted)
        finally:
            for node in adding:
                node.adds_to = node.hand_over = None
        self._deferred = [product for product in uses if product.gradient is not None]
        # A leaf may have made one of those gradients its own, and the next backward would add to it.
        kept = {_memory_of(product.gradient) for product in self._deferred}
        for leaf in (node.variable for node in leaves if kept):
            if leaf.grad is not None and _memory_of(leaf.grad) in kept:
                leaf.grad = leaf.grad.clone()

    def finish(self) -> None:
        while self._deferred:
            self._deferred.pop().add()


class _Product:
    """One use of a weight. Its node's hook owns it, so it holds nothing of the graph, and does nothing until begun."""

    __slots__ = ("begun", "borrowed", "gradient", "operand", "padding", "transposed", "waits", "weight", "writes")

    def __init__(self, use: Use) -> None:
        self.weight, self.transposed, self.padding = use.weight, use.transposed, use.padding
        self.operand: Any = use.operand.detach()
        self.gradient: Any = None
        self.writes = write_count(use.operand)
        # Unless an op of this graph made it, the operand may be a buffer that the next forward refills.
        self.borrowed = use.operand.grad_fn is None or self.writes > 0
        self.begun = self.waits = False

    def begin(self, defer: bool) -> None:
        self.begun, self.waits = True, defer

    def take(self, _: Any, given: Sequence[Tensor | None]) -> None:
        if not self.begun or given[0] is None:
            self.operand = None
            return
        if self.waits and self.borrowed and write_count(self.operand) == self.writes:
            self.operand, self.writes = self.operand.clone(), 0
        self.gradient = with_memory(given[0])
        self.writes += write_count(self.gradient)
        if not self.waits:
            self.add()

    def add(self) -> None:
        """Neither tensor is in a graph, so this makes none."""
        weight, operand, gradient, total = self.weight, self.operand, self.gradient, self.weight.grad
        self.operand = self.gradient = None
        if write_count(operand) + write_count(gradient) != self.writes:
            raise RuntimeError(
                "One of the variables needed for gradient computation has been modified by an inplace operation: a "
                f"layer's input of shape {list(operand.shape)}, or its gradient. Use the op's out-of-place form."
            )
        if operand.is_floating_point():
            left, right = (gradient, operand) if self.transposed else (operand, gradient)
            weight.grad = onednn.outer_products(left, right, total)
            return
        indices, rows = operand.flatten(), gradient.reshape(operand.numel(), weight.shape[1])
        if self.padding is not None:
            counted = indices != self.padding
            indices, rows = indices[counted], rows[counted]
        weight.grad = (torch.zeros_like(weight) if total is None else total).index_add_(0, indices, rows)


def _fits(use: Use) -> bool:
    return use.operand.layout == torch.strided and _takes_sums(use.weight)


def _takes_sums(weight: Tensor) -> bool:
    dense = weight.layout == torch.strided and (weight.grad is None or not weight.grad.is_sparse)
    plain = dense and weight.is_cpu and weight.ndim == 2 and weight.is_floating_point() and weight.is_contiguous()
    return plain and weight.requires_grad and takes_gradient_quietly(weight)


def _memory_of(tensor: Tensor) -> int | None:
    return tensor.untyped_storage().data_ptr() if tensor.layout == torch.strided else None
