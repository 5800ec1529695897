"""Ops that work element by element, with broadcasting."""

import cmath
from typing import Any

import torch
from torch import Tensor

from shardwise.tensor.aliasing import viewed
from shardwise.tensor.dispatch import Op, ops_named, rule
from shardwise.tensor.dtensor import DTensor, wrap
from shardwise.tensor.fallback import IN_PLACE_OPERATORS, fallback
from shardwise.tensor.layout import Layout
from shardwise.tensor.operands import finished, lifted, mesh_of, shard_of
from shardwise.tensor.solver import Labels, Shapes, run, solve

_OPS = """
abs absolute acos acosh add addcdiv addcmul angle arccos arccosh arcsin arcsinh arctan arctan2 arctanh asin asinh atan
atan2 atanh bitwise_and bitwise_left_shift bitwise_not bitwise_or bitwise_right_shift bitwise_xor ceil celu clamp
clamp_max clamp_min clip complex conj_physical copysign cos cosh deg2rad digamma div divide eq erf erfc erfinv exp
exp2 expm1 fix float_power floor floor_divide fmax fmin fmod frac frexp gcd ge greater greater_equal gt hardshrink
heaviside hypot i0 igamma igammac isclose isfinite isinf isnan isneginf isposinf isreal lcm ldexp le lerp less
less_equal lgamma log log10 log1p log2 logaddexp logaddexp2 logical_and logical_not logical_or logical_xor logit lt
masked_fill maximum minimum mul multiply mvlgamma nan_to_num ne neg negative nextafter not_equal polar polygamma pow
rad2deg reciprocal relu remainder round rsqrt rsub selu sgn sigmoid sign signbit sin sinc sinh sqrt square sub
subtract tan tanh threshold true_divide trunc xlogy
"""
_OPERATORS = """
add radd sub rsub mul rmul truediv rtruediv div rdiv floordiv rfloordiv mod rmod pow rpow neg abs invert and rand or ror
xor rxor lshift rlshift rshift rrshift eq ne lt le gt ge
"""
_ACTIVATIONS = """
celu elu gelu hardsigmoid hardswish hardtanh leaky_relu logsigmoid mish relu relu6 selu silu softplus softshrink
threshold
"""
_SPECIAL = [name for name in torch.special.__all__ if name not in ("logsumexp", "softmax", "log_softmax")]

_SUMS = frozenset(
    ops_named("add add_ sub sub_ subtract subtract_ T.__add__ T.__radd__ T.__sub__ T.__iadd__ T.__isub__")
)
_SCALINGS = frozenset(
    ops_named("mul mul_ multiply multiply_ neg neg_ negative T.__mul__ T.__rmul__ T.__imul__ T.__neg__")
)
_DIVISIONS = frozenset(ops_named("div div_ divide divide_ true_divide T.__truediv__ T.__itruediv__ T.__idiv__"))


def _spelled(pattern: str, names: str) -> str:
    return " ".join(pattern.format(name) for name in names.split())


def broadcasting(shapes: Shapes, linear: bool = False, pinned: bool = False) -> Labels:
    inputs = [None if shape is None else tuple(range(-len(shape), 0)) for shape in shapes]
    output = max((dims for dims in inputs if dims is not None), key=len)
    return Labels(inputs, [output, output], linear=linear, pinned=pinned, elementwise=True)  # frexp has two outputs


def _aligned_shards(layout: Layout, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any] | None:
    """The shards, in the usual case that all tensors have `layout`."""
    shards = []
    for arg in args:
        if type(arg) is DTensor and arg._layout is layout:
            shards.append(arg._local)
        elif isinstance(arg, Tensor):
            return None
        else:
            shards.append(arg)
    if kwargs:
        for value in kwargs.values():
            if isinstance(value, Tensor):
                return None
    return shards


def _with_keywords(func: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Op:
    """`func` as a function of all its arguments in a row."""
    return lambda *values: func(*values[: len(args)], **dict(zip(kwargs, values[len(args) :], strict=True)))


def _is_linear(func: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Whether the op may be applied to each term of a partial sum.

    A tensor as a factor does not count, since one infinite entry would turn the terms that are 0 into NaN.
    """
    if not args or not isinstance(args[0], Tensor) or not (args[0].is_floating_point() or args[0].is_complex()):
        return False
    scalars = [*args[1:], *kwargs.values()]
    if func in _SUMS:
        other = scalars.pop(0) if len(args) > 1 else None
        if not isinstance(other, Tensor) or other.dtype != args[0].dtype:
            return False
    elif func not in _SCALINGS and func not in _DIVISIONS:
        return False
    finite = all(isinstance(each, int | float | complex) and cmath.isfinite(each) for each in scalars)
    return finite and not (func in _DIVISIONS and 0 in scalars)


def _lazily(func: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> DTensor | None:
    """Scales or caps lazy logits."""
    input, *numbers = args
    if not all(type(each) in (int, float) for each in (*numbers, *kwargs.values())):
        return None
    empty = torch.empty(0, dtype=input.dtype, device=input.device, requires_grad=True)
    probe = func(empty, *numbers, **kwargs)
    if type(probe) is not Tensor or probe is empty or probe.dtype != input.dtype:
        return None
    if probe.requires_grad != torch.is_grad_enabled():
        return None
    return input._lazy.with_elements(lambda shard: func(shard, *numbers, **kwargs), input._layout.dense, input.dtype)


@rule(f"{_OPS} {_spelled('T.__{}__', _OPERATORS)} {_spelled('special.{}', ' '.join(_SPECIAL))} T.where")
def pointwise(func: Op, /, *args: Any, **kwargs: Any) -> Any:
    linear = False
    if args and type(first := args[0]) is DTensor:
        if first._lazy and (lazy := _lazily(func, args, kwargs)) is not None:
            return lazy
        if (layout := first._layout).partial:
            # A sum that has been reduced before is used as such, so that it is never reduced again as part of another.
            linear = all(getattr(each, "_reduced", None) is None for each in args) and _is_linear(func, args, kwargs)
        else:
            shard, result = first._local, None
            if len(args) == 1 and not kwargs:
                result = func(shard)
            elif len(args) == 2 and not kwargs and type(other := args[1]) is DTensor and other._layout is layout:
                result = func(shard, other._local)
            elif shards := _aligned_shards(layout, args, kwargs):
                result = func(*shards, **kwargs)
            if type(result) is Tensor:  # not so for frexp, or an operator that declines, which take the general way
                return wrap(result, layout.dense) if result is not shard else first
    if kwargs:
        return run(broadcasting, _with_keywords(func, args, kwargs), (*args, *kwargs.values()), linear)
    return run(broadcasting, func, args, linear)


@rule(
    " ".join(f"{name}_" for name in _OPS.split() if hasattr(Tensor, f"{name}_") or hasattr(torch, f"{name}_"))
    + f" {_spelled('T.__{}__', IN_PLACE_OPERATORS)} F.elu_ F.hardtanh_ F.leaky_relu_"
)
def in_place(func: Op, /, *args: Any, **kwargs: Any) -> Any:
    """The target keeps its layout, so that its views stay true."""
    if not args:
        return fallback(func, **kwargs)
    layout = args[0]._layout if type(args[0]) is DTensor else None
    if layout is not None and not layout.partial and (shards := _aligned_shards(layout, args, kwargs)):
        func(*shards, **kwargs)
        return args[0]
    target, *others = (*args, *kwargs.values())
    function = _with_keywords(func, args, kwargs)
    if not isinstance(target, DTensor):
        if mesh_of(others)._coordinate is not None:
            function(target, *(each.full_tensor() if isinstance(each, DTensor) else each for each in others))
    elif not target._layout.partial:
        function(*solve(broadcasting, (target, *others), False, True)[1])
    elif _is_linear(func, args, kwargs):
        terms = [
            shard_of(each.expand(target.shape), target._layout) if isinstance(each, Tensor) else each for each in others
        ]
        function(target._local, *terms)
    else:
        copy_(Tensor.copy_, target, function(finished(target).clone(), *others))
    return target


@rule(_spelled("F.{}", _ACTIVATIONS))
def activation(func: Op, /, *args: Any, inplace: bool = False, **kwargs: Any) -> Any:
    return in_place(func, *args, inplace=True, **kwargs) if inplace else pointwise(func, *args, **kwargs)


@rule("torch.where")
def where(func: Op, /, *args: Any, **kwargs: Any) -> Any:
    if len(args) + len(kwargs) == 1:
        return torch.nonzero(*args, *kwargs.values(), as_tuple=True)
    return pointwise(func, *args, **kwargs)


@rule("T.copy_")
def copy_(func: Op, input: Tensor, other: Tensor, non_blocking: bool = False) -> Tensor:
    if not isinstance(input, DTensor) or not input._layout.partial:
        return in_place(func, input, other, non_blocking)
    source = lifted(other if isinstance(other, Tensor) else torch.tensor(other), mesh_of([input, other])).to(
        input.dtype
    )
    input._local.copy_(shard_of(source.expand(input.shape), input._layout))
    return input


@rule("fill_ zero_")
def fill_(func: Op, input: Tensor, *value: Any, **named: Any) -> Tensor:
    if not isinstance(input, DTensor) or not input._layout.partial:
        return in_place(func, input, *value, **named)
    return copy_(Tensor.copy_, input, func(input.new_empty(()), *value, **named))


@rule("real imag conj positive T.__pos__")
def elementwise_view(func: Op, input: DTensor) -> DTensor:
    shard = func(input._local)
    if shard is input._local:
        return input
    return viewed(input, shard, input._layout)


@rule("equal")
def equal(func: Op, input: Tensor, other: Tensor) -> bool:
    return input.shape == other.shape and bool(torch.eq(input, other).all())


@rule("allclose")
def allclose(func: Op, /, *args: Any, **kwargs: Any) -> bool:
    return bool(torch.isclose(*args, **kwargs).all())
