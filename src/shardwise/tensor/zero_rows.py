"""Finds the rows that have no gradient, which a linear layer's backward then leaves out.

Padding and tokens after the last target affect no loss, so their gradient is exactly zero in every layer. Finding them
reads values, which would stall a GPU, so this is for CPUs.
"""

import contextlib
import threading
from collections.abc import Iterator

import torch
from torch import Tensor

from shardwise.tensor.lazy_logits import nobody_counts_saved
from shardwise.tensor.rehearsal import rehearsal

_SMALLEST_PRODUCT = 1 << 24  # multiplications; a smaller one costs less than looking at it
_FEWEST_ZEROS = 0.1  # of the rows; fewer save less than the copies of the others cost
_scope = threading.local()


@contextlib.contextmanager
def skipping_zero_rows(likely: bool) -> Iterator[None]:
    """Meanwhile, this rank's large products look for such rows if they are `likely`."""
    outer, _scope.likely = getattr(_scope, "likely", False), likely and not rehearsal.running
    try:
        yield
    finally:
        _scope.likely = outer


def are_worth_finding(multiplications: int) -> bool:
    """In the backward of a product of that size. A recomputation would not know of the scope."""
    likely = multiplications >= _SMALLEST_PRODUCT and getattr(_scope, "likely", False)
    return likely and torch.is_grad_enabled() and nobody_counts_saved()


def others(gradient: Tensor, input: Tensor | None) -> Tensor | None:
    """The rows that count, or None for all. One column tells the candidates, so most gradients are hardly read."""
    counts = gradient[:, 0] != 0
    candidates = (~counts).nonzero().squeeze(1)
    if len(candidates) < _FEWEST_ZEROS * len(counts):
        return None
    counts[candidates] = gradient.index_select(0, candidates).abs_().amax(1) != 0
    if input is not None and not input.sum().isfinite():  # zero times infinity is not zero
        return None
    rows = counts.nonzero().squeeze(1)
    return rows if len(rows) <= (1 - _FEWEST_ZEROS) * len(counts) else None
