"""The ops of `torch.ops.aten`, which exported graphs call.

Most have a Python binding with the same name and arguments, and go to its rule. The table spells out the others.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from shardwise._torch.aten import aten_name, bindings
from shardwise._torch.tensors import OpOverload, OpOverloadPacket
from shardwise.tensor.dispatch import RULES, Op, rule
from shardwise.tensor.fallback import fallback
from shardwise.tensor.rules.loss import REDUCTIONS
from shardwise.tensor.rules.pointwise import in_place, pointwise

_ACTIVATIONS = ["elu", "hardsigmoid", "hardswish", "hardtanh", "leaky_relu", "mish", "relu6", "silu"]
rule(" ".join(f"native.{name}" for name in _ACTIVATIONS))(pointwise)
rule(" ".join(f"native.{name}_" for name in _ACTIVATIONS))(in_place)


def _slice(input: Tensor, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1) -> Tensor:
    return input[(*[slice(None)] * range(input.ndim)[dim], slice(start, end, step))]


def _brackets(indices: Sequence[Tensor | None]) -> tuple[Any, ...] | None:
    """The index that means the same. There is none if a tensor has no dims, since brackets take that as an integer."""
    if any(each is not None and not each.ndim for each in indices):
        return None
    return tuple(slice(None) if each is None else each for each in indices)


def _index(input: Tensor, indices: Sequence[Tensor | None]) -> Tensor:
    index = _brackets(indices)
    return fallback(torch.ops.aten.index.Tensor, input, indices) if index is None else input[index]


def _index_put_(input: Tensor, indices: Sequence[Any], values: Tensor, accumulate: bool = False) -> Tensor:
    if all(each is not None for each in indices):
        return input.index_put_(tuple(indices), values, accumulate)
    index = _brackets(indices)
    if index is None or accumulate:
        return fallback(torch.ops.aten.index_put_.default, input, indices, values, accumulate)
    input[index] = values
    return input


def _to(input: Tensor, *args: Any, layout: Any = None, pin_memory: Any = None, **options: Any) -> Tensor:
    if layout not in (None, torch.strided):
        raise ValueError(f"A DTensor cannot take the layout {layout}. Convert its .full_tensor() instead.")
    return input.to(*args, **{name: value for name, value in options.items() if value is not None})


def _assert_metadata(input: Tensor, size: Any = None, stride: Any = None, dtype: Any = None, **place: Any) -> None:
    if dtype not in (None, input.dtype) or (size is not None and tuple(size) != input.shape):
        raise RuntimeError(f"Tensor metadata mismatch: the graph expects dtype {dtype} and size {size}.")


def _promoting(func: Op) -> Op:
    return lambda input, dim, half_to_float: func(input, dim, torch.float32 if half_to_float else None)


def _class_loss(
    func: Op,
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    reduction: int = 1,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
) -> Tensor:
    smoothing = {"label_smoothing": label_smoothing} if label_smoothing else {}
    return func(input, target, weight, ignore_index=ignore_index, reduction=REDUCTIONS[reduction], **smoothing)


_SPELLED_OUT: dict[str, Op] = {
    "cross_entropy_loss": functools.partial(_class_loss, functional.cross_entropy),
    "nll_loss": functools.partial(_class_loss, functional.nll_loss),
    "nll_loss_nd": functools.partial(_class_loss, functional.nll_loss),
    "slice": _slice,
    "index": _index,
    "index_put_": _index_put_,
    "index_put": lambda input, *args, **kwargs: _index_put_(input.clone(), *args, **kwargs),
    "alias": lambda input: input.view(input.shape),
    "copy": lambda input, src, non_blocking=False: input.clone().copy_(src),
    "lift_fresh_copy": torch.clone,
    "to": _to,
    "to_copy": functools.partial(_to, copy=True),
    "assert_metadata": _assert_metadata,
    "sym_size": Tensor.size,
    "sym_numel": Tensor.numel,
    "sym_stride": Tensor.stride,
    "numpy_T": lambda input: input.T,
    "mT": lambda input: input.mT,
    "promoting_softmax": _promoting(torch.softmax),
    "promoting_log_softmax": _promoting(torch.log_softmax),
    "einsum": lambda equation, tensors, path=None: torch.einsum(equation, *tensors),
    "tensordot": lambda input, other, dims_self, dims_other: torch.tensordot(input, other, (dims_self, dims_other)),
    "broadcast_tensors": lambda tensors: list(torch.broadcast_tensors(*tensors)),
    "pad": functional.pad,
    "constant_pad_nd": lambda input, pad, value=0: functional.pad(input, pad, value=value),
}


@functools.cache
def _public_form(op: Op) -> Op | None:
    name = aten_name(op)
    if name is None:
        return None
    return _SPELLED_OUT.get(name) or next((func for func in bindings(name) if func in RULES), None)


def by_name(op: Op, /, *args: Any, **kwargs: Any) -> Any:
    """The rule of every op of `torch.ops` that has none of its own."""
    func = _public_form(op)
    if func is None or not args or "out" in kwargs:
        return fallback(op, *args, **kwargs)
    return func(*args, **kwargs)


RULES[OpOverload] = RULES[OpOverloadPacket] = by_name
