"""Private names that the sharded tensor needs: wrappers, version counters, the autograd engine and custom Functions."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch._functorch import autograd_function, pyfunctorch
from torch.autograd import forward_ad, function

make_wrapper: Callable[..., Any] = Tensor._make_wrapper_subclass
without_interception = torch._C.DisableTorchFunctionSubclass
set_data = vars(torch._C.TensorBase)["data"].__set__
shares_storage = torch._C._is_alias_of  # type: ignore[attr-defined]
storage_address = torch._C._storage_address  # type: ignore[attr-defined]
assert_on_device = torch._assert_async
bump_versions = torch._C._increment_version
current_backward = torch._C._current_graph_task_id
transformed_function_call = autograd_function.custom_function_call  # a custom Function's `apply` under torch.func
outside_transforms = pyfunctorch.temporarily_clear_interpreter_stack
forward_mode = forward_ad  # its `_current_level` is negative while no tensor can have a tangent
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


def has_tangent(tensor: Tensor) -> bool:
    return forward_ad.unpack_dual(tensor).tangent is not None


def is_view(tensor: Tensor) -> bool:
    return tensor._is_view()


def owns_storage(tensor: Tensor) -> bool:
    """Whether no other tensor is a view of the same memory. The storage's Python object counts as one user."""
    return torch._C._storage_Use_Count(tensor.untyped_storage()._cdata) <= 2


def distrust_version(tensor: Tensor) -> None:
    """Makes `version` give None for every tensor on this storage."""
    setattr(tensor.untyped_storage(), _UNVERSIONED, True)


def unversioned_alias(tensor: Tensor) -> Tensor:
    """`tensor.data`. Writes through it bypass the version counter, so `version` stops trusting the storage."""
    distrust_version(tensor)
    return tensor.data


def scale_all(tensors: list[Tensor], factor: Tensor) -> None:
    """Multiplies in place by a 0-dim tensor. For each dtype that is a few kernels, however many tensors there are."""
    for dtype in dict.fromkeys(tensor.dtype for tensor in tensors):
        own = factor.to(torch.promote_types(dtype.to_real(), torch.float32))
        torch._foreach_mul_([tensor for tensor in tensors if tensor.dtype == dtype], own)


def after_backward(callback: Callable[[], Any]) -> None:
    """Calls `callback` when the running backward pass ends."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def has_setup_context(cls: Any) -> bool:
    return bool(function._is_setup_context_defined(cls.setup_context))


def has_accumulation_hooks(leaf: Tensor) -> bool:
    return bool(leaf._post_accumulate_grad_hooks)
