"""Private names behind `torch.ops.aten`: schemas, and the Python bindings that are generated from them."""

from collections.abc import Callable
from typing import Any

import torch

native = torch._C._nn
"""The C++ functions that `torch.nn.functional` calls."""

_PLACES = (torch._C._VariableFunctions, native, torch._C._linalg, torch._C._special, torch._C._fft, torch.Tensor)

ALIASES = {
    "_assert_tensor_metadata": "assert_metadata",
    "_local_scalar_dense": "item",
    "_log_softmax": "promoting_log_softmax",
    "_softmax": "promoting_softmax",
    "_to_copy": "to_copy",
    "_unsafe_index": "index",
    "_unsafe_view": "reshape",
}
"""The names by which the rules know some private ops."""


def aten_name(op: Any) -> str | None:
    """`add` for `aten.add` and `aten.add.Tensor`. None for an op of another library, or an `out=` overload."""
    if isinstance(op, torch._ops.OpOverload):
        if any(argument.is_out for argument in op._schema.arguments):
            return None
        op = op.overloadpacket
    library, _, name = op._qualified_op_name.partition("::")
    return ALIASES.get(name, name) if library == "aten" else None


def bindings(name: str) -> list[Callable[..., Any]]:
    """The functions and methods that take the arguments of the aten op, in its order."""
    return [getattr(place, name) for place in _PLACES if callable(getattr(place, name, None))]


def argument_names(name: str) -> list[str]:
    """Those of the op's default overload."""
    return [argument.name for argument in getattr(torch.ops.aten, name).default._schema.arguments]
