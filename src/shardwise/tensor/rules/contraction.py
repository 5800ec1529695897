"""Products that sum over some dims. Sharding such a dim leaves a partial sum."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from shardwise.tensor.dispatch import Op, rule
from shardwise.tensor.dtensor import DTensor
from shardwise.tensor.fallback import fallback
from shardwise.tensor.layout import Layout
from shardwise.tensor.lazy_logits import FEWEST_CLASSES, is_head, lazy_product
from shardwise.tensor.local_linear import SMALLEST_WEIGHT, local_linear
from shardwise.tensor.rules.autocast import in_low_precision
from shardwise.tensor.rules.labelled import run_filled, through_copy
from shardwise.tensor.solver import Dims, Labels, Shapes, equation, run, solve

_LINEAR = equation("... i, o i, o -> ... o", added=(2,))
_DOT = equation("i, i ->")
_OUTER = equation("m, n -> m n")


def _matmul(shapes: Shapes) -> Labels:
    first, second = (list(shape or ()) for shape in shapes)
    left, right = len(first), len(second)
    if not left or not right or first[-1] != second[max(right - 2, 0)]:
        raise RuntimeError(f"Matrices of shapes {first} and {second} cannot be multiplied.")
    rows, columns = ("m",) * (left > 1), ("n",) * (right > 1)
    batch = tuple(range(2 - max(left, right), 0))
    inputs = [(*range(2 - left, 0), *rows, "k"), (*range(2 - right, 0), "k", *columns)]
    return Labels(inputs, [(*batch, *rows, *columns)])


def _is_sparse(operand: Tensor) -> bool:
    return type(operand) is Tensor and operand.layout != torch.strided


@rule("matmul mm bmm mv linalg.matmul T.__matmul__")
def matmul(func: Op, input: Tensor, other: Tensor) -> Any:
    if _is_sparse(input) or _is_sparse(other):
        return fallback(func, input, other)
    is_product = func.__name__.strip("_") == "matmul" and type(other) is DTensor and other.ndim == 2
    if is_product and is_head(other.shape[1], other.shape[0]) and input.shape[-1:] == other.shape[:1]:
        return linear(torch.nn.functional.linear, input, other.t())
    return run(_matmul, func, (input, other))


@rule("T.__rmatmul__")
def reversed_matmul(func: Op, input: Tensor, other: Tensor) -> Any:
    return run(_matmul, Tensor.matmul, (other, input))


def _linear_on_shards(input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    result = local_linear(input, weight, bias)
    return torch.nn.functional.linear(input, weight, bias) if result is None else result


@rule("F.linear")
def linear(func: Op, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
    shape = weight._layout.shape if type(weight) is DTensor else weight.shape
    if len(shape) != 2 or (bias is not None and bias.ndim != 1):
        product = input @ (weight.mT if weight.ndim > 1 else weight)
        return product if bias is None else product + bias
    outputs, width = shape
    if outputs < FEWEST_CLASSES or type(weight) is not DTensor or input.ndim < 2 or not is_head(outputs, width):
        return run(_LINEAR, func if outputs * width < SMALLEST_WEIGHT else _linear_on_shards, (input, weight, bias))
    plan, shards = solve(_LINEAR, (input, weight, bias))
    shardings = [plan.shared.get(label, ()) for label in plan.labels.outputs[0]]
    layout = Layout(plan.mesh, (*input.shape[:-1], outputs), shardings)
    lazy = None if plan.partial or layout.outside else lazy_product(shards[0], shards[1], shards[2], layout)
    return plan.result(_linear_on_shards(*shards), shards) if lazy is None else lazy


@rule("dot vdot")
def dot(func: Op, input: Tensor, other: Tensor) -> Any:
    return run(_DOT, func, (input, other))


@rule("outer ger")
def outer(func: Op, input: Tensor, vec2: Tensor) -> Any:
    return run(_OUTER, func, (input, vec2))


def _added_to(shapes: Shapes, text: str) -> Labels:
    product = equation(text)(shapes[1:])
    output = product.outputs[0]
    return Labels([output[len(output) - len(shapes[0] or ()) :], *product.inputs], [output], added=(0,))


_ADDING = {
    "addmm": "m k, k n -> m n",
    "baddbmm": "b m k, b k n -> b m n",
    "addbmm": "b m k, b k n -> m n",
    "addmv": "m k, k -> m",
    "addr": "m, n -> m n",
}
_FACTORS = {
    "addmm": "mat1 mat2",
    "baddbmm": "batch1 batch2",
    "addbmm": "batch1 batch2",
    "addmv": "mat vec",
    "addr": "vec1 vec2",
}


@rule(" ".join(_ADDING))
def add_product(func: Op, *operands: Tensor, beta: Any = 1, alpha: Any = 1, **named: Tensor) -> Any:
    names = ("input", *_FACTORS[func.__name__].split())[len(operands) :]
    if len(operands) > 3 or named.keys() != set(names):
        return fallback(func, *operands, **named, **({} if (beta, alpha) == (1, 1) else {"beta": beta, "alpha": alpha}))
    operands += tuple(named[name] for name in names)

    def on_shards(added: Tensor, left: Tensor, right: Tensor) -> Tensor:
        is_layer = (func.__name__, beta, alpha, added.shape) == ("addmm", 1, 1, right.shape[1:])
        result = local_linear(left, right, added, transposed=True) if is_layer else None
        return func(added, left, right, beta=beta, alpha=alpha) if result is None else result

    return run_filled(_added_to, on_shards, operands, _ADDING[func.__name__])


rule(" ".join(f"T.{name}_" for name in _ADDING))(through_copy)


def _einsum(shapes: Shapes, text: str) -> Labels:
    left, arrow, right = text.replace(" ", "").replace("...", ".").partition("->")
    if not arrow:
        right = "." + "".join(sorted(letter for letter in left if letter.isalpha() and left.count(letter) == 1))
    terms = [" ".join(term).replace(".", "...") for term in (*left.split(","), right)]
    labels = equation(f"{', '.join(terms[:-1])} -> {terms[-1]}")(shapes)
    # A letter that one operand repeats takes a diagonal, which needs those dims whole.
    repeated = {label for dims in labels.inputs for label in dims or () if (dims or ()).count(label) > 1}

    def whole(dims: Dims | None) -> Dims:
        return tuple(None if label in repeated else label for label in dims or ())

    return Labels([whole(dims) for dims in labels.inputs], [whole(labels.outputs[0])], linear=len(shapes) == 1)


@rule("torch.einsum")
def einsum(func: Op, text: str, *operands: Any) -> Any:
    operands = tuple(operands[0]) if len(operands) == 1 and isinstance(operands[0], list | tuple) else operands
    left, _, right = text.replace("...", "").replace(" ", "").partition("->")
    if len(operands) == 1 and set(left) == set(right) and len(left) > len(right):
        return fallback(func, text, *operands)  # a diagonal, which is a view
    return run(_einsum, lambda *shards: func(text, *shards), operands, text)


def _tensordot(shapes: Shapes, left: tuple[int, ...], right: tuple[int, ...]) -> Labels:
    first, second = (list(range(len(shape or ()))) for shape in shapes)
    inputs: list[list[Any]] = [[("first", dim) for dim in first], [("second", dim) for dim in second]]
    for place, (mine, theirs) in enumerate(zip(left, right, strict=True)):
        inputs[0][mine] = inputs[1][theirs] = place
    output = tuple(label for dims in inputs for label in dims if not isinstance(label, int))
    return Labels([tuple(dims) for dims in inputs], [output])


@rule("torch.tensordot")
def tensordot(func: Op, a: Tensor, b: Tensor, dims: Any = 2) -> Any:
    if isinstance(dims, int):
        dims = (range(-dims, 0), range(dims))
    if not isinstance(dims, Sequence):
        return fallback(func, a, b, dims)
    left, right = map(tuple, dims)
    return run(_tensordot, lambda *shards: func(*shards, (list(left), list(right))), (a, b), left, right)


@rule("inner")
def inner(func: Op, input: Tensor, other: Tensor) -> Any:
    return run(_tensordot, func, (input, other), (-1,), (-1,)) if input.ndim and other.ndim else input * other


@rule("linalg.vecdot")
def vecdot(func: Op, x: Tensor, y: Tensor, *, dim: int = -1) -> Any:
    products = x.to(in_low_precision(x)).conj() * y.to(in_low_precision(y))
    return products.sum(dim, dtype=products.dtype)


@rule("torch.bilinear")
def bilinear(func: Op, input1: Tensor, input2: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
    return run_filled(equation("... i, ... j, o i j, o -> ... o", added=(3,)), func, (input1, input2, weight, bias))
