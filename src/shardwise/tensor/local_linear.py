"""A linear layer on this rank's shards, where ours is quicker than PyTorch's: by its kernel, or by skipping rows."""

from typing import Any

import torch
from torch import Tensor

from shardwise._torch import onednn
from shardwise._torch.patches import function_apply
from shardwise._torch.products import AddsInPlace, Use, unsafe_view
from shardwise.tensor import zero_rows
from shardwise.tensor.lazy_logits import is_plain

SMALLEST_WEIGHT = 1 << 12
"""A layer with fewer elements is all host time, and is not worth asking about."""


def local_linear(input: Tensor, weight: Tensor, bias: Tensor | None = None, transposed: bool = False) -> Tensor | None:
    """`linear`, or None if PyTorch's own is as good. A `transposed` weight has a row for each input feature."""
    width, outputs = weight.shape if transposed else weight.shape[::-1]
    rows = input.numel() // (width or 1)
    skips = zero_rows.are_worth_finding(rows * width * outputs)
    if not (skips or onednn.suits(input, rows, width, outputs)) or torch.is_autocast_enabled("cpu"):
        return None
    for each in (input, weight) if bias is None else (input, weight, bias):
        if not (is_plain(each) and each.is_cpu and each.dtype == input.dtype):
            return None
    if input.shape[-1] != width or (bias is not None and bias.shape != (outputs,)):
        return None
    if input.ndim == 2:
        return function_apply(_Linear, transposed, skips, input, bias, weight)
    result = function_apply(_Linear, transposed, skips, input.reshape(rows, width), bias, weight)
    # Hooks and writes act otherwise on a view, so it is one just where PyTorch's result is.
    is_view = bias is not None and bias.is_contiguous() and input.is_contiguous()
    return (Tensor.view if is_view else unsafe_view)(result, (*input.shape[:-1], outputs))


class _Linear(AddsInPlace):
    @staticmethod
    def forward(ctx: Any, transposed: bool, skips: bool, input: Tensor, bias: Tensor | None, weight: Tensor) -> Tensor:
        ctx.transposed, ctx.skips, ctx.rows = transposed, skips, input.shape[0]
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(input if ctx.needs_input_grad[4] else None, weight if ctx.needs_input_grad[2] else None)
        return onednn.linear(input, weight.t() if transposed else weight, bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> Any:
        if gradient is None:
            return (None,) * 5
        input, weight = ctx.saved_tensors
        of_input = of_bias = of_weight = None
        # A gradient that is zero may still have a derivative.
        rows = zero_rows.others(gradient, input) if ctx.skips and not torch.is_grad_enabled() else None
        if rows is not None:
            gradient, input = gradient.index_select(0, rows), None if input is None else input.index_select(0, rows)
        if weight is not None:
            of_input = onednn.linear(gradient, weight if ctx.transposed else weight.t())
            if rows is not None:
                of_input = of_input.new_zeros(ctx.rows, of_input.shape[1]).index_copy_(0, rows, of_input)
        if ctx.needs_input_grad[3]:
            of_bias = gradient.sum(0)
        if (leaf := getattr(ctx, "adds_to", None)) is not None:
            ctx.hand_over(Use(leaf, input, not ctx.transposed), gradient)
        elif input is not None:
            of_weight = onednn.outer_products(*((input, gradient) if ctx.transposed else (gradient, input)))
        return None, None, of_input, of_bias, of_weight
