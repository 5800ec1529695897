"""Random ops. One seed gives the same whole tensor on any mesh, and each rank makes only its shard."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from shardwise._torch.pytree import tree_leaves
from shardwise.errors import ShardwiseError
from shardwise.tensor.dispatch import Op, rule, unruled
from shardwise.tensor.dtensor import DTensor, wrap
from shardwise.tensor.fallback import name_of
from shardwise.tensor.layout import Layout
from shardwise.tensor.operands import finished, mesh_of
from shardwise.tensor.recording import unrecorded
from shardwise.tensor.redistribute import connected
from shardwise.tensor.rng import dropped, fuses_dropout, keep_mask, next_key, sampled, second_key

Generator = torch.Generator | None
Shaping = Callable[[Tensor], Tensor]


def _drawn(like: DTensor, dtype: torch.dtype, generator: Generator, shaping: Shaping) -> DTensor:
    layout, device = like._layout.with_partial(()), like._local.device
    key = next_key(layout.mesh, generator)
    shard = sampled(key, layout, dtype.to_real(), device, shaping)
    if dtype.is_complex:
        shard = torch.complex(shard, sampled(second_key(second_key(key)), layout, shard.dtype, device, shaping))
    return wrap(shard, layout)


def _filled(func: Op, input: DTensor, args: tuple[Any, ...], generator: Generator, shaping: Shaping) -> DTensor:
    with unrecorded():  # PyTorch's own checks
        func(torch.empty(1, dtype=input.dtype, device="cpu"), *args, generator=torch.Generator())
    return input.copy_(_drawn(input, input.dtype, generator, shaping))  # type: ignore[return-value]


def _drawn_from(sample: Any, *parameters: Any) -> DTensor:
    """As on one device, a sample gives the parameters of its distribution a gradient of zero."""
    shards = [each._local if isinstance(each, DTensor) else each for each in parameters]
    return wrap(connected(sample._local, shards), sample._layout)


def _standard_normal(uniform: Tensor, dtype: torch.dtype) -> Tensor:
    # erfinv is faster, but its last bit may depend on an element's place in the shard, which only float64 would keep.
    return torch.special.ndtri(uniform) if dtype.to_real() == torch.float64 else (2 * uniform - 1).erfinv_() * 2**0.5


@rule("T.uniform_")
def uniform_(
    func: Op, input: DTensor, low: float = 0, to: float = 1, *, generator: Generator = None, **named: float
) -> Any:
    low = named.get("from", low)
    steps = 2 / torch.finfo(input.dtype).eps if input.is_floating_point() or input.is_complex() else 1
    # Rounding down to the dtype's precision first keeps the cast from reaching the upper end.
    return _filled(func, input, (low, to), generator, lambda u: (u * steps).floor_() * ((to - low) / steps) + low)


@rule("T.normal_")
def normal_(func: Op, input: DTensor, mean: float = 0, std: float = 1, *, generator: Generator = None) -> Any:
    spread = std * 0.5**0.5 if input.is_complex() else std
    return _filled(func, input, (mean, std), generator, lambda u: _standard_normal(u, input.dtype) * spread + mean)


@rule("T.log_normal_")
def log_normal_(func: Op, input: DTensor, mean: float = 1, std: float = 2, *, generator: Generator = None) -> Any:
    return _filled(func, input, (mean, std), generator, lambda u: (_standard_normal(u, input.dtype) * std + mean).exp())


@rule("T.exponential_")
def exponential_(func: Op, input: DTensor, lambd: float = 1, *, generator: Generator = None) -> Any:
    return _filled(func, input, (lambd,), generator, lambda u: -u.log() / lambd)


@rule("T.cauchy_")
def cauchy_(func: Op, input: DTensor, median: float = 0, sigma: float = 1, *, generator: Generator = None) -> Any:
    return _filled(func, input, (median, sigma), generator, lambda u: (math.pi * (u - 0.5)).tan() * sigma + median)


@rule("T.geometric_")
def geometric_(func: Op, input: DTensor, p: float, *, generator: Generator = None) -> Any:
    return _filled(func, input, (p,), generator, lambda u: (u.log() / math.log1p(-p)).ceil())


@rule("T.random_")
def random_(func: Op, input: DTensor, *ends: int, generator: Generator = None, **named: int) -> Any:
    low, high = (0, *ends)[-2:] if ends and not named else (0, None)
    if high is None or high - low > 1 << 32:
        return with_agreed_seed(func, input, *ends, generator=generator, **named)
    return _filled(func, input, ends, generator, lambda u: (u * (high - low)).long() + low)


@rule("T.bernoulli_")
def bernoulli_(func: Op, input: Tensor, p: Any = 0.5, *, generator: Generator = None) -> Any:
    if not isinstance(input, DTensor):
        return input.copy_(torch.bernoulli(p.expand(input.shape), generator=generator))
    own = finished(p)._local if isinstance(p, DTensor) else p
    if not ((own.is_meta or ((own >= 0) & (own <= 1)).all()) if isinstance(own, Tensor) else 0 <= own <= 1):
        raise RuntimeError("bernoulli takes probabilities from 0 to 1.")
    return input.copy_(_drawn_from((_drawn(input, torch.float64, generator, lambda u: u) < p).to(input.dtype), p))


@rule("bernoulli")
def bernoulli(func: Op, input: DTensor, p: float | None = None, *, generator: Generator = None) -> Any:
    return torch.empty_like(input).bernoulli_(input if p is None else p, generator=generator)


@rule("rand_like randn_like randint_like")
def random_like(
    func: Op, input: DTensor, *ends: int, generator: Generator = None, requires_grad: bool = False, **kwargs: Any
) -> Any:
    ends = (*ends, *(kwargs.pop(name) for name in ("low", "high") if name in kwargs))
    method = {"rand_like": "uniform_", "randn_like": "normal_", "randint_like": "random_"}[func.__name__]
    result = getattr(torch.empty_like(input, **kwargs), method)(*map(int, ends), generator=generator)
    return result.requires_grad_(requires_grad)


@rule("torch.normal")
def normal(func: Op, mean: Any = 0.0, std: Any = 1.0, *, generator: Generator = None) -> Any:
    with torch.no_grad():
        if bool(torch.as_tensor(std < 0).any()):
            raise RuntimeError("normal takes a std of at least 0.")
        sample = torch.empty_like(mean + std).normal_(generator=generator) * std + mean
    return _drawn_from(sample, mean, std)


def _factors(func: Op, input: DTensor, p: float) -> DTensor:
    layout = input._layout.with_partial(()) if input._layout.partial else input._layout
    if "feature" in name_of(func):  # one draw for each sample and channel
        rest = input.ndim - 2
        layout = Layout(layout.mesh, (*layout.shape[:2], *[1] * rest), (*layout.shardings[:2], *[()] * rest))
    return wrap(keep_mask(next_key(layout.mesh), layout, p, input.dtype, input._local.device), layout)


def _is_off(p: float, train: bool) -> bool:
    if not 0 <= p <= 1:
        raise ValueError(f"dropout probability has to be between 0 and 1, but got {p}")
    return p == 0 or not train


@rule("F.dropout")
def dropout_layer(func: Op, input: DTensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Any:
    return dropout(torch.dropout_ if inplace else torch.dropout, input, p, training)


@rule("torch.dropout torch.dropout_ torch.feature_dropout torch.feature_dropout_")
def dropout(func: Op, input: DTensor, p: float, train: bool) -> Any:
    if _is_off(p, train):
        return input
    if func is torch.dropout and fuses_dropout(input._local, p) and input._layout.dense.strides is None:
        input = finished(input)
        layout = input._layout.dense
        return wrap(dropped(next_key(layout.mesh), layout, p, input._local), layout)
    factors = _factors(func, input, p)
    return input.mul_(factors) if name_of(func).endswith("_") else input * factors


@rule("torch.alpha_dropout torch.alpha_dropout_ torch.feature_alpha_dropout torch.feature_alpha_dropout_")
def alpha_dropout(func: Op, input: DTensor, p: float, train: bool) -> Any:
    if _is_off(p, train):
        return input
    floor = -1.7580993408473766  # where SELU saturates; the affine map restores the mean and the variance
    scale = ((1 - p) * (1 + p * floor**2)) ** -0.5 if p < 1 else 0.0
    result = (input.masked_fill(_factors(func, input, p) == 0, floor) - p * floor) * scale
    return input.copy_(result) if name_of(func).endswith("_") else result


@rule("torch.native_dropout")
def native_dropout(func: Op, input: DTensor, p: float, train: bool | None) -> Any:
    factors = torch.ones_like(input) if _is_off(p, train is not False) else _factors(func, input, p)
    return input * factors, factors != 0


@rule(
    "multinomial poisson binomial rrelu rrelu_ torch._standard_gamma torch._sample_dirichlet torch.svd_lowrank "
    "torch.pca_lowrank torch.lobpcg F.fractional_max_pool2d "
    "F.fractional_max_pool3d F.fractional_max_pool2d_with_indices F.fractional_max_pool3d_with_indices"
)
def with_agreed_seed(func: Op, /, *args: Any, generator: Generator = None, **kwargs: Any) -> Any:
    """Every rank runs the whole op, so all must draw the same numbers."""
    mesh = mesh_of(tree_leaves((args, kwargs)))
    source = generator or torch.default_generator
    before, key = source.get_state(), next_key(mesh, generator)
    devices = [torch.cuda.current_device()] if mesh.device_type == "cuda" else []
    try:
        with torch.random.fork_rng(devices):
            torch.default_generator.manual_seed(key)
            for device in devices:
                torch.cuda.default_generators[device].manual_seed(key)
            return unruled(func, *args, **kwargs)
    except ShardwiseError:  # an op that needs all microbatches is tried again, and must then get the same key
        source.set_state(before)
        raise
