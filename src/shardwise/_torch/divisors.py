"""Reads from an autograd graph what a node divides by."""

import ctypes
import math
from typing import Any

import torch
from torch.autograd.graph import Node

_MEAN, _SUM = 1, 2  # a loss function's reductions
_CURVED = {"Sqrt", "Rsqrt", "Pow", "Reciprocal", "Exp", "Log", "Log2", "Log10", "Log1P", "Abs", "Sigmoid", "Tanh"}


def gives_scalar(node: Node, output: int) -> bool:
    """Whether that output of the node's op has no dims."""
    return not node._input_metadata[output].shape


def is_summed_loss(node: Node | None) -> bool:
    """Whether the op is a loss function with reduction="sum"."""
    return getattr(node, "_saved_reduction", None) == _SUM


def only_reduces(node: Node) -> bool:
    """Whether the op is a sum, a mean or a division: the steps in which a mean over some dims may be taken."""
    return type(node).__name__.startswith(("SumBackward", "MeanBackward", "DivBackward"))


def is_curved(node: Node) -> bool:
    """Whether the op is a root, a power or the like, whose mean is not its value at the mean."""
    return type(node).__name__.partition("Backward")[0] in _CURVED


@torch.no_grad()
def divisor_of(node: Any) -> float | None:
    """The one constant by which a division, a mean or a mean loss divides. None for any other op."""
    name = type(node).__name__
    if name == "MeanBackward0":
        return float(node._saved_self_sym_numel)
    if name == "MeanBackward1":
        sizes = node._saved_self_sym_sizes
        dims = [ctypes.c_int64(dim).value for dim in node._saved_dim or ()]  # negative ones are saved without a sign
        return float(math.prod([sizes[dim] for dim in dims] if dims and sizes else sizes))
    if getattr(node, "_saved_reduction", None) == _MEAN:
        weight = getattr(node, "_saved_total_weight", None)
        return float(node._saved_target.numel() if weight is None else weight)
    if name in ("DivBackward0", "DivBackward1") and all(edge[0] is None for edge in node.next_functions[1:]):
        other = torch.as_tensor(node._saved_other)
        return None if other.ndim else float(other)
    return None
