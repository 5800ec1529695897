"""The norm layers that keep running statistics. Batch norm uses those of the whole batch, however it is sharded."""

from typing import Any

import torch
from torch import Tensor

from shardwise.tensor.dispatch import Op, rule
from shardwise.tensor.fallback import fallback
from shardwise.tensor.operands import lifted, mesh_of
from shardwise.tensor.rules.labelled import is_sharded, run_filled
from shardwise.tensor.rules.normalization import affine, per_channel, standardized
from shardwise.tensor.solver import equation

_WITH_KNOWN_STATISTICS = equation("n c ..., c, c, c, c -> n c ...")


@rule("torch.batch_norm torch.instance_norm")
def running_norm(
    func: Op,
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
    cudnn_enabled: bool,
) -> Any:
    operands = (input, weight, bias, running_mean, running_var)

    def on_shards(*shards: Tensor | None) -> Tensor:
        return func(*shards, training, momentum, eps, cudnn_enabled)

    if input.ndim < 2 or not input.numel():
        return fallback(func, *operands, training, momentum, eps, cudnn_enabled)
    gains, offsets, *_ = (per_channel(each, input) for each in operands[1:])
    if not training:
        return run_filled(_WITH_KNOWN_STATISTICS, on_shards, operands)
    space = tuple(range(2, input.ndim))
    dims = (0, *space) if func is torch.batch_norm else space
    if not is_sharded(input, *dims) and running_mean is None and running_var is None:
        images = ("_ c" if func is torch.batch_norm else "n c") + " _" * len(space)
        return run_filled(equation(f"{images}, c, c, c, c -> {images}"), on_shards, operands)

    values, mean, variance = standardized(lifted(input, mesh_of(operands)), dims, eps)
    count = input.numel() // mean.numel()
    with torch.no_grad():
        _follow(running_mean, mean, momentum)
        _follow(running_var, variance * count / (count - 1), momentum)
    return affine(values, gains, offsets, input.dtype)


def _follow(running: Tensor | None, seen: Tensor, momentum: float) -> None:
    """Instance norm has seen a value for each sample, and follows their mean."""
    if running is not None:
        running.lerp_(seen.mean(0).flatten().to(running.dtype), momentum)
