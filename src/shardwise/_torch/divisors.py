"""Reads from an autograd graph what a node divides by."""

import math

import torch
from torch.autograd.graph import Node

_MEAN = 1


def gives_scalar(node: Node, output: int) -> bool:
    """Whether that output of the node's op has no dims."""
    return not node._input_metadata[output].shape


def divisor_of(node: Node) -> float | None:
    """The constant by which a division or a mean with a 0-dim result divides. None for any other op."""
    name = type(node).__name__
    if name == "MeanBackward0":
        return float(node._saved_self_sym_numel)  # type: ignore[attr-defined]
    if name == "MeanBackward1":
        return float(math.prod(node._saved_self_sym_sizes))  # type: ignore[attr-defined]
    if getattr(node, "_saved_reduction", None) == _MEAN:  # a loss function's
        weight = getattr(node, "_saved_total_weight", None)
        return float(node._saved_target.numel() if weight is None else weight)  # type: ignore[attr-defined]
    if name == "DivBackward1" or (name == "DivBackward0" and node.next_functions[1][0] is None):
        with torch.no_grad():
            return float(node._saved_other)  # type: ignore[attr-defined]
    return None
