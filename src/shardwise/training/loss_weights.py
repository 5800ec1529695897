"""Follows the learned tensors that `loss_fn` reads by itself, and not through the model's output."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from shardwise._torch.graphs import leaves_read_since, next_node_number
from shardwise.pipelining.trees import leaves
from shardwise.tensor.dtensor import DTensor
from shardwise.training.state import State


class LossWeights:
    """Those of one step: the model's own, as in a penalty, and others, such as a learned temperature."""

    def __init__(self, state: State) -> None:
        self._state = state
        self._names = {parameter._local: entry.names[0] for entry, parameter in state.parameters()}
        self._earlier: dict[Tensor, Tensor] = {}  # for each tensor outside the model, its gradient before this step
        self.warning: str | None = None

    def watch(self, loss_fn: Callable[[Any, Any], Any], output: Any, batch: Any) -> Any:
        """Gives `loss_fn(output, batch)`."""
        start = next_node_number()
        loss = loss_fn(output, batch)
        returned = {id(_piece(leaf)) for leaf in leaves(output).values()}
        for leaf in leaves_read_since(start, _piece(loss)) if isinstance(loss, Tensor) else ():
            if leaf not in self._names:
                if leaf not in self._earlier:
                    self._earlier[leaf] = torch.zeros_like(leaf) if leaf.grad is None else leaf.grad.clone()
            elif self._state.pipeline.size > 1 and id(leaf) not in returned:
                self.warning = (
                    f"loss_fn reads {self._names[leaf]}, but it runs on the last stage, where model.parameters() "
                    "leaves out the other stages' weights. For a penalty on all weights, use the optimizer's "
                    "weight_decay, or add it inside the model's forward."
                )
        return loss

    @torch.no_grad()
    def rescale(self, factor: float) -> None:
        """Multiplies what this step added to the gradients outside the model."""
        for leaf, earlier in self._earlier.items():
            if leaf.grad is None:  # a DTensor's piece, which hands its gradient on at once
                raise ValueError(
                    "loss_fn uses a sharded weight that is not the model's, whose gradient cannot be weighted by "
                    "microbatch. Move it into the model, or give the microbatches' counts with weight_fn."
                )
            leaf.grad.copy_(earlier + (leaf.grad - earlier) * factor)


def _piece(value: Any) -> Any:
    return value._local if isinstance(value, DTensor) else value
