"""Ops that need whole lines along some dims, such as sorts, scans and Fourier transforms.

The other dims keep their shardings. If one of the op's own dims is sharded, that sharding moves to another dim.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from shardwise.tensor.dispatch import Op, rule
from shardwise.tensor.dtensor import DTensor, wrap
from shardwise.tensor.fallback import fallback
from shardwise.tensor.operands import finished
from shardwise.tensor.redistribute import move
from shardwise.tensor.rules.autocast import in_float32
from shardwise.tensor.rules.labelled import holds_tensor, run_filled, through_copy
from shardwise.tensor.rules.reduction import wide
from shardwise.tensor.rules.slicing import wrapped_dim
from shardwise.tensor.sharding import Factor, is_simple, shard_index
from shardwise.tensor.solver import Labels, Shapes


def _fourier(*names: str) -> str:
    return " ".join(f"fft.{kind}{name}" for name in names for kind in ("", "i", "r", "ir", "h", "ih"))


def _fourier_dims(s: Any = None, dim: Any = None, norm: Any = None) -> Any:
    return tuple(range(-len(s), 0)) if dim is None and s is not None else dim


# Each function reads the arguments after the input, and gives the op's own dims, with None for all of them.
_KEEPING: dict[str, Callable[..., Any]] = {
    "cumprod cummax cummin logcumsumexp": lambda dim, dtype=None: dim,
    "sort argsort": lambda dim=-1, descending=False, stable=False: dim,
    "msort flipud": lambda: 0,
    "fliplr": lambda: 1,
    "topk": lambda k, dim=-1, largest=True, sorted=True: dim,
    "flip": lambda dims, *more: (dims, *more) if more else dims,
    "roll": lambda shifts, dims=None: None if dims in ((), []) else dims,
    "rot90": lambda k=1, dims=(0, 1): dims,
    "native.glu": lambda dim=-1: dim,
    _fourier("fft"): lambda n=None, dim=-1, norm=None: dim,
    _fourier("fft2"): lambda s=None, dim=(-2, -1), norm=None: dim,
    _fourier("fftn"): _fourier_dims,
    "fft.fftshift fft.ifftshift": lambda dim=None: dim,
}
# These give the dims, and whether they stay.
_REDUCING: dict[str, Callable[..., Any]] = {
    "median nanmedian": lambda dim=None, keepdim=False: (dim, keepdim),
    "mode": lambda dim=-1, keepdim=False: (dim, keepdim),
    "kthvalue": lambda k, dim=-1, keepdim=False: (dim, keepdim),
}


def _needing(shapes: Shapes, dims: tuple[int, ...], keepdim: bool) -> Labels:
    labels = tuple(None if dim in dims else dim for dim in range(len(shapes[0] or ())))
    output = labels if keepdim else tuple(label for label in labels if label is not None)
    return Labels([labels], [output, output])  # a second output holds the indices


def along(func: Op, input: Tensor, dim: Any, keepdim: bool, /, *args: Any, **kwargs: Any) -> Any:
    """`func(input, *args, **kwargs)` for an op that works along `dim`, which may be several dims or None for all."""
    given = range(input.ndim) if dim is None else dim if isinstance(dim, list | tuple) else (dim,)
    dims = tuple({wrapped_dim(each, input.ndim) for each in given})
    if len(dims) >= input.ndim or holds_tensor((*args, *kwargs.values())):
        return fallback(func, input, *args, **kwargs)
    return run_filled(_needing, lambda shard: func(shard, *args, **kwargs), (input,), dims, keepdim)


def _from_table(read: Callable[..., Any], reduces: bool, func: Op, input: Tensor, /, *args: Any, **kwargs: Any) -> Any:
    try:
        found = read(*args, **kwargs)
    except TypeError:
        return fallback(func, input, *args, **kwargs)
    dim, keepdim = found if reduces else (found, True)
    return along(func, input, dim, keepdim, *args, **kwargs)


for _names, _read in (_KEEPING | _REDUCING).items():
    rule(_names)(functools.partial(_from_table, _read, _names in _REDUCING))
rule("T.cumsum_ T.cumprod_")(through_copy)


@rule("cumsum")
def cumsum(func: Op, input: DTensor, dim: int, *, dtype: torch.dtype | None = None) -> Any:
    """Along a sharded dim, each rank adds the totals of the ranks before it to its own running sum."""
    dim = wrapped_dim(dim, input.ndim)
    input = finished(input)
    layout = input._layout.with_partial(())
    if not input.ndim or not layout.axes(dim):
        return wrap(func(input._local, dim, dtype=dtype), layout)
    if not is_simple(layout.shape[dim], layout.shardings[dim]):
        return along(func, input, dim, True, dim, dtype=dtype)
    dtype = dtype or (in_float32(input) if input.is_floating_point() or input.is_complex() else torch.long)
    shard = input._local.to(dtype).to(wide(dtype))
    (factor,) = layout.shardings[dim]
    ranks = len(factor.sizes)
    one_each = layout.with_sharding(dim, (Factor(ranks, factor.axes, (1,) * ranks),), ranks)
    totals = move(shard.sum(dim, True, dtype=shard.dtype), one_each, layout.with_sharding(dim, (), ranks))
    earlier = totals.narrow(dim, 0, shard_index(factor, layout.mesh.shape, layout.coordinate))
    return wrap((shard.cumsum(dim) + earlier.sum(dim, True)).to(dtype), layout)


@rule("diff")
def diff(
    func: Op, input: Tensor, n: int = 1, dim: int = -1, prepend: Tensor | None = None, append: Tensor | None = None
) -> Any:
    if n < 1 or not input.ndim:
        return fallback(func, input, n, dim, prepend, append)
    if prepend is not None or append is not None:
        input = torch.cat([part for part in (prepend, input, append) if part is not None], dim)
    subtract = torch.logical_xor if input.dtype == torch.bool else torch.sub
    for _ in range(min(n, max(input.shape[dim], 1))):
        length = max(input.shape[dim] - 1, 0)
        input = subtract(input.narrow(dim, input.shape[dim] - length, length), input.narrow(dim, 0, length))
    return input
