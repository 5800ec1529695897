"""Private names that keeping a model live needs: a tensor's identity and hooks, modules' hooks and wrappers' names."""

import re
import sys
import types
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize, stateless
from torch.utils.hooks import RemovableHandle

CHECKPOINT_WRAPPER = "_checkpoint_wrapped_module"
_WRAPPERS = (CHECKPOINT_WRAPPER, "_orig_mod")
_WRAPPER_NAMES = re.compile(rf"(^|(?<=\.))({'|'.join(_WRAPPERS)})(\.|$)")


def without_wrappers(name: str) -> str:
    """A module's or tensor's name as it would be without `checkpoint_wrapper` and `torch.compile`."""
    return _WRAPPER_NAMES.sub("", name).removesuffix(".")


def unwrapped(module: nn.Module) -> nn.Module:
    inner = next((module._modules[key] for key in _WRAPPERS if key in module._modules), None)
    return module if inner is None else unwrapped(inner)


def become(tensor: Tensor, other: Tensor) -> None:
    """Makes the object `tensor` be what `other` is, for all who refer to it. `other` is of no use afterwards."""
    torch._C._swap_tensor_impl(tensor, other)
    tensor.__class__, other.__class__ = type(other), type(tensor)
    tensor.__dict__, other.__dict__ = vars(other), vars(tensor)


def hook_tables(tensor: Tensor) -> tuple[Any, Any]:
    """A plain leaf's gradient hooks and post-accumulate hooks, in the tables that their handles refer to, or None."""
    return tensor._backward_hooks, tensor._post_accumulate_grad_hooks


def next_hook_id() -> int:
    return RemovableHandle.next_id


def remove_forward_hooks(modules: Iterable[nn.Module], ids: range) -> None:
    """It goes by id, since a copy of a module has the hooks but no handles."""
    for module in modules:
        for table in (module._forward_pre_hooks, module._forward_hooks):
            for key in [key for key in table if key in ids]:
                del table[key]


def has_hooks(module: nn.Module) -> bool:
    return bool(
        module._forward_pre_hooks or module._forward_hooks or module._backward_pre_hooks or module._backward_hooks
    )


def with_parameters(module: nn.Module, parameters: Mapping[str, Tensor]) -> nn.Module:
    """A shallow copy that has its class's forward, no parametrizations, and these tensors for parameters."""
    copy: Any = object.__new__(parametrize.type_before_parametrizations(module))
    vars(copy).update({name: value for name, value in vars(module).items() if name not in ("forward", *parameters)})
    copy._parameters = dict.fromkeys(module._parameters) | {
        name: tensor for name, tensor in parameters.items() if "." not in name
    }
    copy._modules = {key: child for key, child in module._modules.items() if key != "parametrizations"}
    for key, child in copy._modules.items():
        inner = {name.removeprefix(f"{key}."): each for name, each in parameters.items() if name.startswith(f"{key}.")}
        if inner:
            copy._modules[key] = with_parameters(child, inner)
    return copy


def in_functional_call() -> bool:
    """Whether `torch.func.functional_call` has lent some module other parameters for a while."""
    frame: types.FrameType | None = sys._getframe()
    while frame is not None and frame.f_code is not stateless._functional_call.__code__:
        frame = frame.f_back
    return frame is not None


def module_behind(parameters: Any) -> nn.Module | None:
    """The module whose `parameters()` this is, if nothing has been taken from it yet."""
    if not isinstance(parameters, types.GeneratorType) or parameters.gi_code is not nn.Module.parameters.__code__:
        return None
    arguments = {} if parameters.gi_frame is None else parameters.gi_frame.f_locals
    return arguments["self"] if arguments.get("recurse") and not parameters.gi_suspended else None


def module_hook_tables(module: nn.Module) -> list[Any]:
    return [table for name, table in vars(module).items() if "_hooks" in name and isinstance(table, dict)]
