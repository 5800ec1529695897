"""Sends each PyTorch call on a DTensor to its rule.

A rule is called as `rule(func, *args, **kwargs)`, with the user's own arguments. An op without one is looked into if
PyTorch wrote it in Python, and is otherwise left to the fallback.
"""

import functools
import types
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from shardwise._torch.aten import native
from shardwise._torch.pytree import tree_leaves, tree_map
from shardwise._torch.tensors import never_compiled
from shardwise.errors import ShardwiseError
from shardwise.runtime.world import joined
from shardwise.tensor.aliasing import LIVE_MIRRORS
from shardwise.tensor.dtensor import DTensor, described, rebind
from shardwise.tensor.fallback import fallback, gathered, name_of, written
from shardwise.tensor.lazy_logits import BORROWING, before_use_of
from shardwise.tensor.watching import WATCHES

Op = Callable[..., Any]
Rule = TypeVar("Rule", bound=Op)

RULES: dict[Op, Op] = {}
UNWATCHED: list[type] = []
"""Stands for `types` in a call that the step's watch has seen already."""

_SPELLINGS = {"axis": "dim", "keepdims": "keepdim"}
_METHODS = (types.MethodDescriptorType, types.WrapperDescriptorType, types.FunctionType)
_COMMON = frozenset([DTensor, Tensor, int, float, bool, tuple, torch.dtype])
_SPACES = {"F": torch.nn.functional, "T": Tensor, "torch": torch, "native": native}


def ops_named(names: str) -> list[Op]:
    """Reads names such as `add F.gelu linalg.norm T.view torch.where aten.slice.Tensor`.

    A bare name is both the function of `torch` and the method of `Tensor`, whichever exist. An attribute stands for its
    getter, or with `=` after it for its setter.
    """
    found = []
    for name in names.split():
        *path, last = name.removesuffix("=").split(".")
        access = "__set__" if name.endswith("=") else "__get__"
        if not path:
            spaces: list[Any] = [torch, Tensor]
        elif path[0] == "aten":
            spaces = [functools.reduce(getattr, path, torch.ops)]
        else:
            spaces = [_SPACES.get(path[0]) or functools.reduce(getattr, path, torch)]
        ops = [getattr(space, last) for space in spaces if hasattr(space, last)]
        ops = [getattr(op, access) if isinstance(op, types.GetSetDescriptorType | property) else op for op in ops]
        ops = [op for op in ops if callable(op) and not isinstance(op, type)]
        if not ops:
            raise AttributeError(f"PyTorch has no op named {name}")
        found += ops
    return found


def rule(names: str) -> Callable[[Rule], Rule]:
    """Makes the decorated function the rule of the named ops."""

    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(ops_named(names), function))
        return function

    return register


def is_tensor_like(kind: type) -> bool:
    """Whether it is no tensor, but handles PyTorch's ops. It must get the op, and the whole DTensor with it."""
    return hasattr(kind, "__torch_function__") and not issubclass(kind, Tensor)


@never_compiled
def dispatch(cls: type, func: Op, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None) -> Any:
    if len(types) > 1 and any(map(is_tensor_like, types)):
        return NotImplemented
    if WATCHES and types is not UNWATCHED and (watch := WATCHES.get(joined())) is not None:
        return watch.call(func, args, kwargs or {})
    if BORROWING:
        before_use_of((*args, *(kwargs or {}).values()))
    try:
        if LIVE_MIRRORS:
            return _with_mirrors(func, args, kwargs or {})
        if kwargs:
            return _with_keywords(func, args, kwargs)
        function = RULES.get(func, unruled)
        match len(args):  # Python inlines a call only if it has no star
            case 1:
                return function(func, args[0])
            case 2:
                return function(func, args[0], args[1])
            case 3:
                return function(func, args[0], args[1], args[2])
        return function(func, *args)
    except (RuntimeError, ValueError, TypeError, IndexError) as error:
        if _could_not_bind(error):
            return fallback(func, *args, **kwargs or {})
        _explain(error, func, args, kwargs or {})
        raise


def add_shortcuts() -> None:
    """Lets a DTensor's methods and attributes skip PyTorch's search for an override, a third of what an op adds."""

    def shortcut(func: Op) -> Op:
        @functools.wraps(func)
        def method(*args: Any, **kwargs: Any) -> Any:
            for each in (*args, *kwargs.values()) if kwargs else args:
                if type(each) not in _COMMON and is_tensor_like(type(each)):
                    return func(*args, **kwargs)
            return dispatch(DTensor, func, (), args, kwargs)

        return never_compiled(method)

    def getter(func: Op) -> Op:
        def fact(tensor: DTensor) -> Any:
            return dispatch(DTensor, func, (), (tensor,)) if WATCHES or BORROWING else RULES[func](func, tensor)

        return never_compiled(fact) if getattr(RULES[func], "reads_no_values", False) else shortcut(func)

    for name in dir(Tensor):
        member = getattr(Tensor, name, None)
        # With a __getitem__ of its own, a 0-dim DTensor would pass for a sequence in torch.tensor([a, b]).
        if name in vars(DTensor) or name == "__getitem__":
            continue
        if isinstance(member, types.GetSetDescriptorType) and member.__get__ in RULES:
            setter = shortcut(member.__set__)
            deleter = (lambda tensor: setattr(tensor, "grad", None)) if name == "grad" else None
            setattr(DTensor, name, property(getter(member.__get__), setter, deleter))
        elif isinstance(member, _METHODS) and member in RULES:
            setattr(DTensor, name, shortcut(member))


def unruled(func: Op, /, *args: Any, **kwargs: Any) -> Any:
    if isinstance(func, types.FunctionType):
        return torch.overrides.redispatch_function(func, (DTensor,), args, kwargs)
    return RULES.get(type(func), fallback)(func, *args, **kwargs)  # the ops of torch.ops share a rule


def _with_keywords(func: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    function = RULES.get(func)
    if function is None:
        return unruled(func, *args, **kwargs)
    if "out" in kwargs:
        return _into(kwargs["out"], func, args, {name: value for name, value in kwargs.items() if name != "out"})
    if "axis" in kwargs or "keepdims" in kwargs:
        kwargs = {_SPELLINGS.get(name, name): value for name, value in kwargs.items()}
    return function(func, *args, **kwargs)


def _into(out: Any, func: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Gives any op with a rule its `out=` form."""
    if out is None:
        return _with_keywords(func, args, kwargs)
    targets = tree_leaves(out)
    sharded = [each for each in tree_leaves((out, args, kwargs)) if isinstance(each, DTensor)]
    if all(each._layout.is_whole for each in sharded) and all(target.numel() for target in targets):
        return gathered(func, *args, **kwargs, out=out)
    result = func(*args, **kwargs)
    for target, value in zip(targets, tree_leaves(result), strict=True):
        if not torch.can_cast(value.dtype, target.dtype):
            raise RuntimeError(f"A result of {value.dtype} cannot be cast to out's {target.dtype}.")
        if target.shape == value.shape:
            target.copy_(value)
        elif not isinstance(target, DTensor):
            target.resize_(value.shape).copy_(value)
        elif isinstance(value, DTensor):
            rebind(target, value._local.to(target.dtype), value._layout)
        else:
            raise RuntimeError(f"out has shape {list(target.shape)}, but needs {list(value.shape)}.")
    return out if isinstance(out, Tensor) else type(result)(targets)


def _with_mirrors(func: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    values = [each for arg in (*args, *kwargs.values()) for each in (arg if isinstance(arg, list | tuple) else (arg,))]
    holders = [each for each in values if type(each) is DTensor and each._mirror is not None]
    if not holders or getattr(RULES.get(func), "reads_no_values", False):
        return _with_keywords(func, args, kwargs)
    for mirror in dict.fromkeys(holder._mirror for holder in holders):
        mirror.refresh()
    result = _with_keywords(func, args, kwargs)
    targets = set(map(id, written(func, args, kwargs)))
    for holder in sorted(holders, key=lambda holder: id(holder) not in targets):
        mirror = holder._mirror
        if mirror is not None and (mirror.was_written() or (mirror.copy_version is None and id(holder) in targets)):
            mirror.write_back(tracked=torch.is_grad_enabled() and holder._local.requires_grad)
    return result


def reads_no_values(function: Rule) -> Rule:
    """Marks a rule that only reads or sets facts about a tensor, so that it never communicates, even for a mirror."""
    function.reads_no_values = True  # type: ignore[attr-defined]
    return function


def _could_not_bind(error: Exception) -> bool:
    """Whether the rule was never entered, because the call has a form that it does not know."""
    trace = error.__traceback__
    while trace is not None and trace.tb_frame.f_code in _CALLERS:
        trace = trace.tb_next
    return trace is None and isinstance(error, TypeError)


def _explain(error: Exception, func: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """Adds the call to the message. Rules call other ops, so the outermost call, which the user wrote, wins."""
    if isinstance(error, ShardwiseError) or len(error.args) != 1 or "backward" in name_of(func):
        return
    reason = vars(error).setdefault("_shardwise_reason", error.args[0])
    shown = tree_map(lambda value: _Text(described(value)) if isinstance(value, Tensor) else value, (args, kwargs))
    words = [*map(repr, shown[0]), *(f"{name}={value!r}" for name, value in shown[1].items())]
    error.args = (f"{reason}\n  in {name_of(func)}({', '.join(words)[:600]})",)


class _Text(str):
    __repr__ = str.__str__


_CALLERS = (dispatch.__code__, _with_keywords.__code__, _with_mirrors.__code__)
DTensor.__torch_function__ = types.MethodType(dispatch, DTensor)  # type: ignore[method-assign]
