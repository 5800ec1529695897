"""Counts the multiplications in matrix products, convolutions and attention, as a measure of work."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from shardwise._torch.op_watching import Op, WatchOps

PRODUCTS = {"mm": 0, "bmm": 0, "addmm": 1, "baddbmm": 1}
"""The place of each product's left operand."""


@dataclass
class Count:
    total: int = 0


@contextmanager
def counting() -> Iterator[Count]:
    """Counts what this thread runs, forward and backward."""
    count = Count()

    def run(op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result = op.run(*args, **kwargs)
        if (found := multiplications(op.name, args, result)) and not args[0].is_meta:
            count.total += found
        return result

    with WatchOps(run):
        yield count


def multiplications(name: str, args: tuple[Any, ...], result: Any) -> int:
    """Of one call of a primitive op."""
    if (name := name.removesuffix("_")) in PRODUCTS:  # weights' gradients may be added in place
        return result.numel() * args[PRODUCTS[name]].shape[-1]
    if name == "_grouped_mm":  # with two matrices, the groups divide the inner length among them
        left, right = args[:2]
        return left.numel() * right.shape[-1]
    if name == "convolution":
        return (args[0] if args[6] else result).numel() * args[1].shape[1:].numel()
    if name == "convolution_backward":
        return sum(args[10][:2]) * args[1 if args[7] else 0].numel() * args[2].shape[1:].numel()
    if name.startswith("_scaled_dot_product"):
        backward = name.endswith("backward")
        query, key, value = args[backward:][:3]
        return (1 + backward) * query.shape[:-1].numel() * key.shape[-2] * (key.shape[-1] + value.shape[-1])
    return 0
