"""Pooling, resampling and the other ops that treat each image, or each channel of it, on its own.

The rules are those of the C++ functions, so `torch.nn.functional` still checks its arguments against the whole shapes.
"""

from typing import Any

from torch import Tensor

from shardwise.tensor.dispatch import Op, rule
from shardwise.tensor.rules.labelled import by_equations, run_filled
from shardwise.tensor.solver import equation

_LINES = """
torch.max_pool1d torch.max_pool1d_with_indices torch.avg_pool1d torch.adaptive_avg_pool1d torch.adaptive_max_pool1d
native.upsample_nearest1d native.upsample_linear1d native.reflection_pad1d native.replication_pad1d
"""
_PLANES = """
torch.max_pool2d native.max_pool2d_with_indices native.avg_pool2d native.adaptive_avg_pool2d native.adaptive_max_pool2d
native.upsample_nearest2d native.upsample_bilinear2d native.upsample_bicubic2d
native.reflection_pad2d native.replication_pad2d
"""
_VOLUMES = """
torch.max_pool3d native.max_pool3d_with_indices native.avg_pool3d native.adaptive_avg_pool3d native.adaptive_max_pool3d
native.upsample_nearest3d native.upsample_trilinear3d native.reflection_pad3d native.replication_pad3d
torch.pixel_shuffle torch.pixel_unshuffle
"""

by_equations(
    {
        _LINES: "... _ -> ... _, ... _",  # a second output holds the indices
        _PLANES: "... _ _ -> ... _ _, ... _ _",
        _VOLUMES: "... _ _ _ -> ... _ _ _, ... _ _ _",
        "native.max_unpool2d": "... _ _, ... _ _ -> ... _ _",
        "native.max_unpool3d": "... _ _ _, ... _ _ _ -> ... _ _ _",
        "native.im2col": "... _ _ _ -> ... _ _",
        "native.col2im": "... _ _ -> ... _ _ _",
        "torch.channel_shuffle torch.native_channel_shuffle": "n _ ... -> n _ ...",
    }
)


def _space(ndim: int) -> str:
    return " _" * (ndim - 2)


@rule("F.interpolate")
def interpolate(func: Op, input: Tensor, /, *args: Any, **kwargs: Any) -> Any:
    images = "n c" + _space(input.ndim)
    return run_filled(equation(f"{images} -> {images}"), lambda shard: func(shard, *args, **kwargs), (input,))


@rule("torch.grid_sampler")
def grid_sample(func: Op, input: Tensor, grid: Tensor, /, *args: Any) -> Any:
    if len(input) != len(grid):
        raise RuntimeError(f"There are {len(input)} images but {len(grid)} grids.")
    labeller = equation(f"n c{_space(input.ndim)}, n ... _ -> n c ...")
    return run_filled(labeller, lambda *shards: func(*shards, *args), (input, grid))


@rule("prelu")
def prelu(func: Op, input: Tensor, weight: Tensor) -> Any:
    channels = input.shape[1] if input.ndim > 1 else 1
    if weight.numel() not in (1, channels):
        raise RuntimeError(f"prelu takes one weight, or one for each of the {channels} channels.")
    dims = "n c ..." if input.ndim > 1 else "..."
    slopes = "c" if weight.numel() > 1 else "_" * weight.ndim
    return run_filled(equation(f"{dims}, {slopes} -> {dims}"), func, (input, weight))
