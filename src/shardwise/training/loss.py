"""Weights the microbatches' mean losses so that they add up to the whole batch's.

A microbatch's weight is its count over the whole batch's, and its count is what its loss really divided by. The total
is needed before the first backward but is known only after the last forward, so it is predicted from the labels. Where
the prediction turns out wrong (class weights, another ignored label), one factor at the end puts the gradients right.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import Node

from shardwise._torch.divisors import divisor_of, gives_scalar, is_curved, is_summed_loss, only_reduces
from shardwise._torch.graphs import leaves_read_since, next_node_number
from shardwise.tensor.dtensor import DTensor
from shardwise.tensor.rules.loss import SeenLoss
from shardwise.training.batch import Batch
from shardwise.training.models import signature
from shardwise.training.state import State
from shardwise.trees import leaves

WeightFn = Callable[[Mapping[str, Any]], Any]


class Outcome(NamedTuple):
    """What the last stage knows at the end of a step, and tells the others."""

    loss: float = math.nan
    dtype: torch.dtype = torch.float32
    correction: float = 1.0  # the factor that this step's gradients still need
    warning: str | None = None
    error: str | None = None


class Weighting:
    """The weights of one step."""

    def __init__(self, batch: Batch, weight_fn: WeightFn | None) -> None:
        self._batch = batch
        self._indices = range(batch.microbatches)
        self._given = (
            None if weight_fn is None else [_checked(weight_fn(batch.whole_microbatch(i))) for i in self._indices]
        )
        self.watches = batch.microbatches > 1 and signature.WHOLE_COUNT not in batch.tree
        self._total = sum(self._given) if self._given and self.watches else None
        self._terms: dict[int, list[float]] = {}  # for each microbatch, the count of each mean in its loss
        self._counts: dict[int, float] = {}
        self._losses: dict[int, Tensor] = {}
        self._undivided = False
        self._curved = False
        self.error: str | None = None

    def weighted(self, microbatch: int, loss: Tensor, ops: Sequence[SeenLoss]) -> list[Tensor]:
        """The plain tensor to differentiate, or nothing for a microbatch without weight, whose mean may be NaN."""
        plain = loss.full_tensor() if isinstance(loss, DTensor) else loss
        self._losses[microbatch] = plain.detach()
        summed = is_summed_loss(_node_of(loss)) or any(op.result is loss and op.reduction == "sum" for op in ops)
        if summed and self._given is None:
            self.watches = False  # sums need no weights
        if not self.watches:
            count = self._counts[microbatch] = float(self._given is None or self._given[microbatch] > 0)
            return [plain] if count else []
        means = list(_means_in(loss, ops))
        terms = self._terms[microbatch] = [count for count, _ in means]
        self._curved |= any(curved for _, curved in means)
        self._undivided |= not terms
        if self._given is not None:
            count = self._given[microbatch]
        else:
            count = terms[0] if terms else self._default_count(microbatch, ops)
            if 0 < count <= 1 and not plain.item():  # 0 / max(count, 1) and 0 / (count + epsilon) are empty means
                count = 0.0
        self._counts[microbatch] = count
        if not count:
            return []
        if self._total is None:
            self._total = self._predicted_total(microbatch, count)
        return [plain * (count / self._total)]

    def outcome(self) -> Outcome:
        if self.error is not None:
            return Outcome(error=self.error)
        counts = [self._counts[index] for index in self._indices]
        losses = torch.stack([self._losses[index] for index in self._indices])
        values, total = losses.tolist(), sum(counts)
        if not total:  # as on one device, this is NaN unless the loss guards against an empty mean
            return Outcome(values[0], losses.dtype)
        loss = sum(value * count for value, count in zip(values, counts, strict=True) if count)
        if not self.watches:
            return Outcome(loss, losses.dtype)
        assert self._total is not None
        correction = 1.0 if math.isclose(self._total, total, rel_tol=1e-14) else self._total / total
        return Outcome(loss / total, losses.dtype, correction, *self._doubts(counts))

    def _doubts(self, counts: list[float]) -> tuple[str | None, str | None]:
        """A warning and an error."""
        if self._given is None and self._undivided:
            return (
                f"The loss does not end in a mean or a division, so the microbatches were taken to be means over "
                f"{_listed(counts)} items. Make loss_fn give a mean, and say over how many items with weight_fn.",
                None,
            )
        used = [index for index in self._indices if counts[index]]
        for term in zip(*(self._terms[index] for index in used), strict=False):
            ratios = [count / counts[index] for count, index in zip(term, used, strict=True)]
            if math.isclose(min(ratios), max(ratios), rel_tol=1e-4):
                continue
            weights = _listed([counts[index] for index in used])
            if self._given is not None:
                return (
                    f"weight_fn weights the microbatches as {weights}, but the loss has a mean over {_listed(term)} "
                    "items, so the gradient is not the whole batch's. Leave weight_fn out, or make it give that count.",
                    None,
                )
            return None, (
                f"The loss adds a mean over {weights} items in the microbatches to one over {_listed(term)}, so no "
                "weighting gives the whole batch's gradient. Use microbatches=1, or choose the weights with weight_fn."
            )
        if self._curved and len(used) > 1:
            return (
                "The loss is a root, a power or another curve of a mean, so the microbatches' losses do not add up to "
                "the whole batch's. Use microbatches=1, or make loss_fn give the mean itself.",
                None,
            )
        return None, None

    def _default_count(self, microbatch: int, ops: Sequence[SeenLoss]) -> float:
        return float(ops[-1].count) if ops else float(len(self._batch.samples_of(microbatch)))

    def _predicted_total(self, microbatch: int, count: float) -> float:
        batch, keys = self._batch, [signature.LABELS]
        labels = batch.tree.get(signature.LABELS)
        if isinstance(labels, Tensor) and labels.ndim and len(labels) == batch.size and labels.dtype == torch.long:
            part = batch.whole_microbatch(microbatch, keys)
            ways = [signature.counted_next_labels] * (labels.ndim > 1) + [signature.counted_labels]
            for way in ways:
                if way(part).item() == count:
                    return float(way(batch.tree))
        return count * batch.size / len(batch.samples_of(microbatch))


def _means_in(loss: Tensor, ops: Sequence[SeenLoss]) -> Iterator[tuple[float, bool]]:
    """The count of each mean in `loss`, and whether a curve such as a root is taken of it.

    It follows the graph for as long as the values have no dims.
    """
    by_node = {_node_of(op.result): op for op in ops if op.reduction != "none"}
    waiting: list[tuple[Node | None, float | None, bool]] = [(_node_of(loss), None, False)]
    seen: set[Node | None] = {None}
    while waiting:
        node, count, curved = waiting.pop()
        if node is None or node in seen:
            continue
        seen.add(node)
        op = by_node.get(node)
        if op is not None and op.reduction == "mean":
            count = float(op.count)
        elif op is None and (divisor := divisor_of(node)) is not None:
            count = abs(divisor) * (1.0 if count is None else count)
        operands = [(operand, slot) for operand, slot in node.next_functions if operand is not None]
        goes_on = count is not None and len(operands) == 1 and only_reduces(operands[0][0])  # as in x.mean(0).mean()
        if op is None and (goes_on or all(gives_scalar(*edge) for edge in operands)):
            waiting += [(operand, count, curved or is_curved(node)) for operand, _ in reversed(operands)]
        elif count is not None:
            yield count, curved


def _node_of(value: Tensor) -> Node | None:
    return (value._local if isinstance(value, DTensor) else value).grad_fn


def _checked(weight: Any) -> float:
    try:
        number = float(weight)
    except (TypeError, ValueError, RuntimeError):
        number = math.nan
    if not 0 <= number < math.inf:
        raise ValueError(f"weight_fn must give one number of at least 0, the count that the loss is over: {weight!r}.")
    return number


def _listed(counts: Sequence[float]) -> str:
    return ", ".join(f"{count:g}" for count in counts)


class LossWeights:
    """Those of one step: the model's own, as in a penalty, and others, such as a learned temperature."""

    def __init__(self, state: State) -> None:
        self._state = state
        self._names = {parameter._local: info.names[0] for info, parameter in state.parameters()}
        self._earlier: dict[Tensor, Tensor] = {}  # for each tensor outside the model, its gradient before this step
        self.warning: str | None = None

    def watch(self, loss_fn: Callable[[Any, Any], Any], output: Any, batch: Any) -> Any:
        """Gives `loss_fn(output, batch)`."""
        start = next_node_number()
        loss = loss_fn(output, batch)
        returned = {id(_shard(leaf)) for leaf in leaves(output).values()}
        for leaf in leaves_read_since(start, _shard(loss)) if isinstance(loss, Tensor) else ():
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
            if leaf.grad is None:  # a DTensor's shard, which hands its gradient on at once
                raise ValueError(
                    "loss_fn uses a sharded weight that is not the model's, whose gradient cannot be weighted by "
                    "microbatch. Move it into the model, or give the microbatches' counts with weight_fn."
                )
            leaf.grad.copy_(earlier + (leaf.grad - earlier) * factor)


def _shard(value: Any) -> Any:
    return value._local if isinstance(value, DTensor) else value
