"""What crosses the axis of microbatches: each adds its term, and the last one completes the total."""

from collections.abc import Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardwise._torch.graphs import next_node_number, reaches

_FOLDS: dict[str, Any] = {"sum": torch.add, "max": torch.maximum, "min": torch.minimum}


class Place(NamedTuple):
    """Where a microbatch's shard lies in a tensor that is gathered over time."""

    shape: tuple[int, ...]
    where: tuple[Any, ...]


class Totals:
    """Those of one step, on this rank. A key names the same op in every microbatch, and in every pass."""

    def __init__(self, microbatches: int) -> None:
        self.microbatches = microbatches
        self.known: dict[Hashable, Tensor] = {}
        self._open: dict[Hashable, tuple[Tensor, int]] = {}  # the total so far, and how many terms it has

    def begin_pass(self) -> None:
        self._open.clear()

    @torch.no_grad()
    def add(self, key: Hashable, term: Tensor, op: str | Place) -> Tensor | None:
        """Gives the total, if it is complete."""
        if key not in self.known:
            total, terms = self._open.pop(key, (None, 0))
            if isinstance(op, Place):
                total = term.new_zeros(op.shape) if total is None else total
                total[op.where] = term
            else:
                total = term.detach().clone() if total is None else _FOLDS[op](total, term)
            if terms + 1 < self.microbatches:
                self._open[key] = total, terms + 1
                return None
            self.known[key] = total
        return self.known[key]


class Terms:
    """One forward's terms that need a gradient.

    The last microbatch runs backward from the loss. An earlier one asks only for the loss's gradient with respect to
    the totals, and runs backward from its own terms with that. So whatever is no sum over samples counts once.
    """

    def __init__(self) -> None:
        self.keys: list[Hashable] = []
        self._terms: list[tuple[Tensor, Tensor, Place | None]] = []
        self._start = 0

    def feed(self, tensor: Tensor) -> bool:
        """Whether the gradient of `tensor` would reach a total, which no single microbatch can work out."""
        return bool(self._terms) and reaches(tensor, {total.grad_fn for _, total, _ in self._terms}, self._start)

    def tied(self, key: Hashable, term: Tensor, value: Tensor, place: Place | None) -> Tensor:
        """`value` as the total of `term`, in its graph."""
        if not self._terms:
            self._start = next_node_number()
        total = _Total.apply(term, [value], place)
        self.keys.append(key)
        self._terms.append((term, total, place))
        return total.clone()  # which the caller may write to

    def roots(self, loss: Tensor) -> list[Tensor]:
        """The numbers whose gradient is an earlier microbatch's part of that of `loss`."""
        if not self._terms:
            return []
        found = torch.autograd.grad(loss, [total for _, total, _ in self._terms], allow_unused=True)
        return [
            torch.real((term * (grad if place is None else grad[place.where]).conj()).sum())
            for (term, _, place), grad in zip(self._terms, found, strict=True)
            if grad is not None
        ]


class _Total(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, term: Tensor, boxed: list[Tensor], place: Place | None) -> Tensor:
        ctx.place = place
        return boxed[0].clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return grad if ctx.place is None else grad[ctx.place.where], None, None
