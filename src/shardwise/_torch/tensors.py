"""Private names that the sharded tensor needs: wrappers, version counters, the autograd engine and custom Functions."""

import gc
import types
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.autograd import function

make_wrapper: Callable[..., Any] = Tensor._make_wrapper_subclass
without_interception = torch._C.DisableTorchFunctionSubclass
shares_storage = torch._C._is_alias_of  # type: ignore[attr-defined]
bump_versions = torch._C._increment_version
current_backward = torch._C._current_graph_task_id
OpOverload = torch._ops.OpOverload
OpOverloadPacket = torch._ops.OpOverloadPacket

_UNVERSIONED = "_shardwise_unversioned"

Function = TypeVar("Function", bound=Callable[..., Any])


def never_compiled(target: Function) -> Function:
    """Like `torch.compiler.disable`, but it adds nothing to a call and does not import the compiler."""
    frames = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(target.__code__, frames._FrameExecStrategy(skip, skip))
    vars(target)["_torchdynamo_disable"] = True
    return target


def version(tensor: Tensor) -> int | None:
    """A number that every write to `tensor` changes, or None if a write could go unnoticed."""
    if tensor.is_inference() or tensor.layout != torch.strided or hasattr(tensor.untyped_storage(), _UNVERSIONED):
        return None
    return tensor._version


def distrust_version(tensor: Tensor) -> None:
    """Makes `version` give None for every tensor on this storage."""
    setattr(tensor.untyped_storage(), _UNVERSIONED, True)


def unversioned_alias(tensor: Tensor) -> Tensor:
    """`tensor.data`. Writes through it bypass the version counter, so `version` stops trusting the storage."""
    distrust_version(tensor)
    return tensor.data


def after_backward(callback: Callable[[], None]) -> None:
    """Calls `callback` when the running backward pass ends."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def function_apply(cls: Any, *args: Any, **kwargs: Any) -> Any:
    """Runs a custom Function as PyTorch would, below anything that `intercept_functions` installed."""
    return super(function._SingleLevelFunction, cls).apply(*args, **kwargs)


def intercept_functions(apply: Callable[..., Any]) -> set[Any]:
    """Sends every custom Function's `apply` through `apply(cls, *args)`, also one that was bound earlier.

    Gives the Functions for which that failed, since an earlier binding is kept where it cannot be replaced.
    """
    if isinstance(vars(function.Function)["apply"], classmethod):  # in torch 2.13 it calls its base's
        setattr(function._SingleLevelFunction, "apply", classmethod(apply))  # noqa: B010
        return set()
    setattr(function.Function, "apply", classmethod(apply))  # noqa: B010
    _rebind_applies()
    return {method.__self__ for method in _bound_applies()}


def _bound_applies() -> list[Any]:
    builtins = (each for each in gc.get_objects() if type(each) is types.BuiltinMethodType)
    return [each for each in builtins if each.__name__ == "apply" and isinstance(each.__self__, function.FunctionMeta)]


def _rebind_applies() -> None:
    """Replaces what `op = Op.apply` left in modules, objects and closures. Those are C methods, with no way in."""
    stale = _bound_applies()
    fresh = {id(method): method.__self__.apply for method in stale}
    for holder in gc.get_referrers(*stale) if stale else ():
        if type(holder) is types.CellType:
            holder.cell_contents = fresh[id(holder.cell_contents)]
        elif type(holder) is dict and "__weakref__" not in holder and "__module__" not in holder:  # not a class's own
            holder.update({key: fresh[id(value)] for key, value in holder.items() if id(value) in fresh})
        elif isinstance(attributes := getattr(holder, "__dict__", None), dict):
            attributes.update({key: fresh[id(value)] for key, value in attributes.items() if id(value) in fresh})


def allow_foreach(kind: type[Tensor]) -> None:
    """Lets optimizers and clipping choose their list kernels for tensors of this kind, as they do for plain ones."""
    from torch.optim.optimizer import _foreach_supported_types as of_optimizers
    from torch.utils._foreach_utils import _foreach_supported_types as of_clipping

    of_optimizers.append(kind)
    of_clipping.append(kind)


def has_setup_context(cls: Any) -> bool:
    return bool(function._is_setup_context_defined(cls.setup_context))


def context_class(cls: Any) -> Any:
    """The class of the `ctx` objects, which are also the graph nodes, of a custom Function."""
    return cls._backward_cls
