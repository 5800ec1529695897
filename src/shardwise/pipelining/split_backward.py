"""Backward in two passes: the inputs' gradients now, for the stage that waits for them, and the weights' later.

The graph has an input side, the nodes that lead to an input, and a weight side, the rest. A *fork* is a node on the
input side with an edge to the weight side, such as a linear layer's matmul. The input pass runs the input side and
keeps what each fork was given. The weight pass asks each fork for its other results alone, and then runs the weight
side in one backward. So each node there runs once, however many forks feed it: a reused weight is counted once, and a
gather that several weights share has one reduction.
"""

import contextlib
from collections import defaultdict
from collections.abc import Callable, Sequence, Set

import torch
from torch.autograd.graph import GradientEdge, Node, get_gradient_edge
from torch.utils.checkpoint import GraphExecGroup

from shardwise._torch import graphs
from shardwise.pipelining.products import Products

Gradient = torch.Tensor | None


def products_in(outputs: Sequence[torch.Tensor], gradients: Sequence[Gradient], weights: Set[int]) -> Products:
    return Products([output for output, _ in _roots(outputs, gradients, ())] if weights else (), weights)


def whole_backward(
    outputs: Sequence[torch.Tensor],
    gradients: Sequence[Gradient],
    inputs: Sequence[torch.Tensor],
    products: Products | None = None,
    defer: bool = False,
) -> list[Gradient]:
    """Both passes of `input_pass` in one. With `defer`, the graph's `products` wait for their `finish`."""
    if roots := _roots(outputs, gradients, inputs):
        tensors, seeds = zip(*roots, strict=True)
        if products:
            products.backward(tensors, seeds, defer)
        else:
            torch.autograd.backward(tensors, seeds)
    found = [tensor.grad for tensor in inputs]
    for tensor in inputs:
        tensor.grad = None
    return found


def input_pass(
    outputs: Sequence[torch.Tensor], gradients: Sequence[Gradient], inputs: Sequence[torch.Tensor]
) -> tuple[list[Gradient], Callable[[], None]]:
    """The gradients of `inputs`, which are leaves, and a function that later adds to every other leaf's `.grad`.

    A gradient of None, given or returned, means that the value was not used.
    """
    roots = _roots(outputs, gradients, inputs)
    edges = [get_gradient_edge(output) for output, _ in roots]
    wanted = [tensor for tensor in inputs if tensor.requires_grad]
    input_side = _input_side([edge.node for edge in edges], [get_gradient_edge(tensor).node for tensor in wanted])
    if not roots or any(map(graphs.resists_splitting, input_side)):
        return whole_backward(outputs, gradients, inputs), lambda: None

    weight_pass = _WeightPass(roots[0][0].device)
    now = []
    for edge, (output, gradient) in zip(edges, roots, strict=True):
        if edge.node in input_side:
            now.append((output, gradient))
        else:
            weight_pass.results.append((edge, gradient))
    if not now:
        return [None] * len(inputs), weight_pass
    with contextlib.ExitStack() as stack:
        for node, next_edges in input_side.items():
            branches = {
                index: GradientEdge(child, slot)
                for index, (child, slot) in enumerate(next_edges)
                if child is not None and child not in input_side
            }
            if branches:
                stack.enter_context(node.register_hook(_Fork(node, branches, weight_pass).record))
        stack.enter_context(weight_pass.recomputation)
        tensors, seeds = zip(*now, strict=True)
        found = iter(torch.autograd.grad(tensors, wanted, seeds, retain_graph=True, allow_unused=True))
    return [next(found) if tensor.requires_grad else None for tensor in inputs], weight_pass


class _WeightPass:
    """What the input pass left to do. Calling it does that, and lets go of the graph."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.results: list[tuple[GradientEdge, Gradient]] = []
        self.forks: list[tuple[_Fork, Sequence[Gradient]]] = []
        self.recomputation = GraphExecGroup()  # both passes share one recomputation of a checkpointed block

    def __call__(self) -> None:
        if self.forks:
            graphs.call_wanting([edge for fork, _ in self.forks for edge in fork.branches.values()], self._run_forks)
        results, self.results = self.results, []
        edges, gradients = [], []
        for edge, gradient in results:
            if gradient is not None or not graphs.is_leaf(edge.node):
                edges.append(edge)
                gradients.append(_no_gradient(edge, self.device) if gradient is None else gradient)
        if edges:
            graphs.backward_from(edges, gradients)

    def _run_forks(self) -> None:
        self.forks.reverse()
        while self.forks:
            fork, given = self.forks.pop()
            with self.recomputation if fork.checkpointed else contextlib.nullcontext():
                made = fork.node(*given)  # type: ignore[operator]
            made = made if isinstance(made, tuple) else (made,)
            self.results += [(edge, made[index]) for index, edge in fork.branches.items()]


class _Fork:
    """A node of the input side, and its edges to the weight side by their place among its results."""

    def __init__(self, node: Node, branches: dict[int, GradientEdge], weight_pass: _WeightPass) -> None:
        self.node = node
        self.branches = branches
        self.weight_pass = weight_pass
        self.custom = graphs.is_custom(node)
        self.checkpointed = not self.custom and graphs.keep_recomputed(node)

    def record(self, made: Sequence[Gradient], given: Sequence[Gradient]) -> None:
        if self.custom:
            self.weight_pass.results += [(edge, made[index]) for index, edge in self.branches.items()]
        else:
            self.weight_pass.forks.append((self, given))


def _no_gradient(edge: GradientEdge, device: torch.device) -> torch.Tensor:
    """Stands for None, which cannot start a backward. The nodes behind `edge` must run: one may be a collective."""
    zero = graphs.zero_gradient(edge, device)
    edge.node.register_prehook(lambda given: tuple(None if gradient is zero else gradient for gradient in given))
    return zero


def _roots(
    outputs: Sequence[torch.Tensor], gradients: Sequence[Gradient], inputs: Sequence[torch.Tensor]
) -> list[tuple[torch.Tensor, torch.Tensor]]:
    if not all(tensor.is_leaf for tensor in inputs):
        raise ValueError("A stage's inputs must be leaves of its graph. Detach them before the forward pass.")
    pairs = zip(outputs, gradients, strict=True)
    return [(output, gradient) for output, gradient in pairs if gradient is not None and output.requires_grad]


def _input_side(roots: list[Node], inputs: list[Node]) -> dict[Node, Sequence[tuple[Node | None, int]]]:
    """The nodes on a path from a root to an input, each with its edges."""
    if not inputs:
        return {}
    edges = {}
    parents = defaultdict(list)
    stack = list(roots)
    while stack:
        node = stack.pop()
        if node not in edges:
            edges[node] = node.next_functions
            for child, _ in edges[node]:
                if child is not None:
                    parents[child].append(node)
                    stack.append(child)
    side: dict[Node, Sequence[tuple[Node | None, int]]] = {}
    stack = [node for node in inputs if node in edges]
    while stack:
        node = stack.pop()
        if node not in side:
            side[node] = edges[node]
            stack += parents[node]
    return side
