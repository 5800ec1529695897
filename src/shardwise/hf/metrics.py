"""Reads TRL's metrics after a step. In microbatches, each one that is read inside it would cost another forward."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor


class _Metric:
    """A gathered tensor, with the few ops that TRL applies to one."""

    def __init__(self, tensor: Tensor) -> None:
        self._tensor = tensor.detach()

    def sum(self) -> "_Metric":
        return _Metric(self._tensor.sum())

    def mean(self) -> "_Metric":
        return _Metric(self._tensor.mean())

    def __truediv__(self, other: "_Metric") -> "_Metric":
        return _Metric(self._tensor / other._tensor)

    def __gt__(self, other: float) -> bool:
        return bool(self._tensor > other)

    def item(self) -> Any:
        """The integers are counts of tokens, which the batch alone decides, so reading them is free."""
        return self._tensor if self._tensor.is_floating_point() else self._tensor.item()


@contextmanager
def reading_later(accelerator: Any, metrics: dict[str, list[Any]]) -> Iterator[None]:
    accelerator.gather = accelerator.gather_for_metrics = _Metric
    try:
        yield
    finally:
        del accelerator.gather, accelerator.gather_for_metrics
    for values in metrics.values():
        values[:] = [each.item() if isinstance(each, Tensor) else each for each in values]
