"""What the watch must know of an op. An op that is not listed takes the slow way, which is always right."""

import functools
import types
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardwise.tensor.dispatch import RULES
from shardwise.tensor.fallback import name_of, written


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# Their one reduction across ranks is the last thing that they do.
_REDUCTIONS = _names("sum nansum mean any all")
_ADDING = _names(
    "add radd iadd sub rsub isub subtract neg negative pos sum mean stack cat concat concatenate view reshape squeeze "
    "unsqueeze flatten expand transpose t T unbind clone contiguous detach data to float double half bfloat16 type_as"
)
_MULTIPLYING = _names("mul rmul imul multiply matmul dot mv mm")
_LINEAR_IN_FIRST = _names("div idiv truediv itruediv true_divide divide getitem")
_READING = _names(
    "item tolist bool int float complex index is_nonzero numpy array format equal allclose contains deepcopy reduce_ex"
)
_SHAPED_BY_VALUES = _names(
    "nonzero argwhere masked_select unique unique_consecutive bincount one_hot repeat_interleave tensor_split"
)
_SHAPED_LIKE_FIRST = _names(
    "zeros_like ones_like empty_like full_like rand_like randn_like randint_like new_zeros new_ones new_empty new_full "
    "new_tensor new new_empty_strided"
)
_SHAPED_LIKE_SECOND = _names("type_as to view_as reshape_as expand_as")
_CASTS = ("bool", "int", "float")  # as methods, and not as __bool__ and the like


class Op(NamedTuple):
    name: str
    transparent: bool  # it reads no values, or is written in other ops, which are watched themselves
    ruled: bool
    shows_shards: bool
    in_place: bool
    reduces: bool
    reads: bool
    differentiates: bool
    example: int | None  # the place of the argument of which only the shape, dtype and device count
    usual: bool = False  # it has a rule, and only makes new tensors from old ones

    def is_linear(self, places: list[bool], kwargs: dict[str, Any]) -> bool:
        """Whether it is affine in those of its tensors for which `places` is true."""
        if self.name in _MULTIPLYING:
            return sum(places) == 1
        if self.name in _LINEAR_IN_FIRST:
            return places[0] and sum(places) == 1 and not kwargs.get("rounding_mode")
        return self.name in _ADDING and not isinstance(kwargs.get("alpha"), Tensor)

    def may_shape_by(self, tensors: list[Tensor]) -> bool:
        """Whether the values of `tensors` might decide the shape of the result."""
        if self.name == "getitem" or self.name == "where":
            return not all(each.is_floating_point() for each in tensors)
        return self.name in _SHAPED_BY_VALUES or not (self.ruled or self.shows_shards)


@functools.lru_cache(4096)
def op_of(func: Any) -> Op:
    spelled = name_of(func).partition(".")[0]
    name, rule = spelled.strip("_"), RULES.get(func)
    looked_into = rule is None and isinstance(func, types.FunctionType) and func.__module__.startswith("torch.")
    op = Op(
        name=name,
        transparent=(looked_into and name not in _READING)
        or (hasattr(rule, "reads_no_values") and name not in ("detach", "data")),
        ruled=rule is not None,
        shows_shards=hasattr(func, "shows_shards"),
        in_place=bool(written(func, (0,), {})) or func.__name__ == "__set__",
        reduces=name in _REDUCTIONS and rule is not None,
        reads=name in _READING and spelled not in _CASTS,
        differentiates=name in ("backward", "grad") and func.__name__ not in ("__get__", "__set__"),
        example=0 if name in _SHAPED_LIKE_FIRST else 1 if name in _SHAPED_LIKE_SECOND else None,
    )
    special = op.transparent or op.in_place or op.reduces or op.reads or op.differentiates
    return op._replace(usual=op.ruled and not special)


def runs_on_shapes(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Whether a call works on the meta device, and so has results whose shapes depend on no values."""
    args, kwargs = mapped(lambda each: torch.empty(each.shape, dtype=each.dtype, device="meta"), (args, kwargs))
    try:
        func(*args, **kwargs)
    except Exception:  # which kind depends on the op
        return False
    return True


def tensors_in(values: Iterable[Any], kind: type = Tensor) -> list[Any]:
    """Those in `values` and in the lists, tuples and dicts among them. It is several times quicker than a pytree."""
    found = []
    for value in values:
        if isinstance(value, kind):
            found.append(value)
        elif isinstance(value, tuple | list):
            found += tensors_in(value, kind)
        elif type(value) is dict:
            found += tensors_in(value.values(), kind)
    return found


def mapped(function: Callable[[Any], Any], value: Any, kind: Any = Tensor) -> Any:
    """An op's arguments with `function` applied to each one of `kind`."""
    if isinstance(value, tuple | list):
        items = [mapped(function, each, kind) for each in value]
        return items if isinstance(value, list) else tuple(items)
    if type(value) is dict:
        return {name: mapped(function, each, kind) for name, each in value.items()}
    return function(value) if kind is Any or isinstance(value, kind) else value
