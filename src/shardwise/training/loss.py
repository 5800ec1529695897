"""What a step needs to know of a loss: whether it is one, what weight it has, and what it learns by itself."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from shardwise import collectives
from shardwise._torch.graphs import leaves_read_since, next_node_number, reads_graph_before
from shardwise.tensor.dtensor import DTensor
from shardwise.tensor.rules.loss import SeenLoss
from shardwise.training.batch import Batch
from shardwise.training.microbatching.axis import Whole
from shardwise.training.models.signature import counted_labels
from shardwise.training.state import State
from shardwise.transport.group import Group
from shardwise.trees import leaves

LossFn = Callable[[Any, Mapping[str, Any]], Any]
WeightFn = Callable[[Mapping[str, Any]], Any]


class CallsModel(functools.partial[Any]):
    """A `loss_fn` that takes only the batch and calls the model itself, as a trainer's own step does."""


def named_losses(loss: Any, loss_fn: LossFn | None, trains: bool) -> dict[Any, Tensor]:
    """The loss under the name None, or in an evaluation perhaps several under their own."""
    if loss is None and loss_fn is None:
        raise ValueError("The model's output has no loss. Put labels in the batch, or give a loss_fn.")
    named = dict(loss) if isinstance(loss, Mapping) and not trains else {None: loss}
    for value in named.values():
        if not isinstance(value, Tensor) or value.numel() != 1:
            found = f"a tensor of shape {list(value.shape)}" if isinstance(value, Tensor) else type(value).__name__
            raise ValueError(f"The loss must be a tensor with one number, such as a mean, but it is {found}.")
    return {name: value.reshape(()) if value.ndim else value for name, value in named.items()}


def given_weights(batch: Batch, microbatches: int, weight_fn: WeightFn) -> list[float]:
    return [_checked(weight_fn(batch.as_given(microbatches, index))) for index in range(microbatches)]


def _checked(weight: Any) -> float:
    try:
        number = float(weight)
    except (TypeError, ValueError, RuntimeError):
        number = math.nan
    if not 0 <= number < math.inf:
        raise ValueError(f"weight_fn must give one number of at least 0, the count that the loss is over: {weight!r}.")
    return number


def count_of_targets(batch: Batch, ops: Sequence[SeenLoss]) -> float:
    """What the first loss function counted. Without one, the labels that are not ignored, or else the samples."""
    return float(ops[0].count if ops else counted_labels(batch.tree, batch.size))


class OuterWeights:
    """The learned tensors that `loss_fn` reads by itself in one step, such as a temperature."""

    def __init__(self, state: State) -> None:
        self._state = state
        self._names: dict[Tensor, str] = {}
        self._earlier: dict[Tensor, Tensor | None] = {}  # each one's gradient before this step
        self._first = next_node_number()
        self.warning: str | None = None

    def watch(self, loss_fn: LossFn, output: Any, batch: Any, repeats: bool) -> Any:
        """Gives `loss_fn(output, batch)`. With `repeats`, backward will run more than once."""
        start = next_node_number()
        loss = loss_fn(output, batch)
        read = leaves_read_since(start, _shard(loss)) if isinstance(loss, Tensor) else []
        if repeats and isinstance(loss, Tensor) and reads_graph_before(self._first, start, _shard(loss)):
            raise Whole("a tensor that loss_fn takes from a graph made before the step")
        own = set()
        if read and not self._names:
            self._names = {parameter._local: info.names[0] for info, parameter in self._state.parameters()}
        for leaf in read:
            if leaf not in self._names:
                if leaf not in self._earlier:
                    self._earlier[leaf] = None if leaf.grad is None else leaf.grad.clone()
            elif self._state.pipeline.size > 1 and all(leaf is not _shard(each) for each in leaves(output).values()):
                own.add(self._names[leaf].rpartition(".")[0])
                self.warning = (
                    f"loss_fn reads {self._names[leaf]}, but it runs on the last stage, where a list made from "
                    "model.parameters() leaves out the other stages' weights. For a penalty on all weights, use the "
                    "optimizer's weight_decay."
                )
        # Other stages' weights raise when they are used, but a list that was made earlier does not show its gaps.
        if len(own) > 1 or (own and all(each in set(read) for each in self._names if each.requires_grad)):
            raise ValueError(self.warning)
        return loss

    def roll_back(self) -> None:
        for leaf, earlier in self._earlier.items():
            leaf.grad = None if earlier is None else earlier.clone()

    @torch.no_grad()
    def sum_over(self, replicas: Group) -> None:
        """After a step in which each of `replicas` had a batch of its own."""
        for leaf, earlier in self._earlier.items():
            if leaf.grad is not None:
                before = torch.zeros_like(leaf) if earlier is None else earlier
                leaf.grad = before + collectives.all_reduce(leaf.grad - before, group=replicas)


def _shard(value: Any) -> Any:
    return value._local if isinstance(value, DTensor) else value
