"""PyTorch's tools that need all parameters at once, on a pipeline, where `model.parameters()` has only one stage's."""

import functools
import sys
import traceback
import weakref
from collections.abc import Callable, Iterable
from contextvars import ContextVar
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.optim import LBFGS
from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from shardwise._torch import patches
from shardwise._torch.modules import module_behind
from shardwise.errors import ShardwiseError
from shardwise.tensor.dtensor import DTensor
from shardwise.training.gradients import clip_grad_norm
from shardwise.training.inventory import inventory, states_in
from shardwise.training.optimizer_watch import Mixing
from shardwise.training.state import State

_MIXES = "_shardwise_mixes"  # on an optimizer that has been watched: whether it relates parameters to each other
_watching: ContextVar[tuple[Any, Any]] = ContextVar("_watching", default=(None, None))  # a step's frame and its Mixing
_pipelines: weakref.WeakSet[State] = weakref.WeakSet()
_within_one_stage = ContextVar("_within_one_stage", default=False)


def watch_tools(state: State) -> None:
    _patch()
    _pipelines.add(state)


@functools.cache
def _patch() -> None:
    patches.route_norms(_total_norm, _clip)
    patches.share_overflows(lambda optimizer: [state.device for state in _stepped_by(optimizer)], _agree_on_overflow)
    register_optimizer_step_pre_hook(_before_step)
    register_optimizer_step_post_hook(_after_step)


def _owners(tensors: Iterable[Any]) -> dict[State, int]:
    """The pipelined models whose parameters or gradients are among `tensors`, and how many of them."""
    given = {id(each) for each in tensors if isinstance(each, DTensor)}
    counts = {}
    for state in list(_pipelines) if given else ():
        parameters = [each for _, each in state.parameters() if isinstance(each, DTensor)]
        if count := sum(id(each) in given or id(getattr(each._leaf, "total", None)) in given for each in parameters):
            counts[state] = count
    return counts


def _stepped_by(optimizer: Optimizer) -> list[State]:
    return list(_owners(parameter for group in optimizer.param_groups for parameter in group["params"]))


def _clip(
    stock: Callable[..., Tensor],
    parameters: Any,
    max_norm: float,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> Tensor:
    """Only `module.parameters()` itself says what was meant. A list could be any stage's share of anything."""
    module = module_behind(parameters)
    if module is not None and any(state in _pipelines for state in states_in(module)):
        if (whole := inventory(module)) is not None:
            return clip_grad_norm(whole, max_norm, norm_type, error_if_nonfinite)
        module = None
    token = _within_one_stage.set(isinstance(parameters, Tensor) or (module is not None and _is_all_here(module)))
    try:
        return stock(parameters, max_norm, norm_type, error_if_nonfinite, foreach)
    finally:
        _within_one_stage.reset(token)


def _is_all_here(module: torch.nn.Module) -> bool:
    members = set(module.modules())
    absent = (info for state in list(_pipelines) for info in state.infos if not info.held)
    return not any(owner in members for info in absent for owner, _ in info.slots)


def _total_norm(stock: Callable[..., Tensor], tensors: Any, *args: Any, **kwargs: Any) -> Tensor:
    if not isinstance(tensors, Tensor) and not _within_one_stage.get():
        tensors = list(tensors)
        for state, count in _owners(tensors).items():
            if count > 1 or sum(each.grad is not None for _, each in state.parameters()) == 1:
                raise ShardwiseError(
                    "On a pipeline, this rank has only its own stages' parameters, so this norm would leave out the "
                    "others. Use model.clip_grad_norm_(max_norm), which gives the whole norm, with max_norm=math.inf "
                    "to only read it. For one parameter's, use parameter.grad.norm()."
                )
    return stock(tensors, *args, **kwargs)


def _agree_on_overflow(optimizer: Optimizer, found: Tensor) -> None:
    for group in sorted({state.everyone for state in _stepped_by(optimizer)}, key=lambda group: group.ranks):
        group.all_reduce([found], [found], "max", note="GradScaler's check for an overflow")


def _before_step(optimizer: Optimizer, *_: Any) -> None:
    """PyTorch's own optimizers are known. Any other is watched in its first step."""
    if (isinstance(optimizer, LBFGS) or vars(optimizer).get(_MIXES)) and _stepped_by(optimizer):
        _refuse(optimizer)
    outer, watch = _watching.get()
    if outer is not None:
        if _is_running(outer):  # this is the step of a base class, or of an optimizer inside
            return
        _watching.set((None, None))  # that step raised, so it had no hook at its end
        watch.__exit__(None, None, None)
    if _MIXES in vars(optimizer) or type(optimizer).__module__.startswith("torch.optim."):
        return
    states, step = _stepped_by(optimizer), sys._getframe(1)
    parameters = [each for state in states for _, each in state.parameters() if each.requires_grad]
    if not any(each.grad is not None for each in parameters):
        return

    def is_on() -> bool:
        return _is_running(step) and not any(each.busy for each in states)  # a closure's forward is no part of it

    owned = {id(each): [each, each.grad, *optimizer.state.get(each, {}).values()] for each in parameters}
    _watching.set((step, Mixing(owned, is_on).__enter__()))


def _after_step(optimizer: Optimizer, *_: Any) -> None:
    step, watch = _watching.get()
    if step is sys._getframe(1):
        _watching.set((None, None))
        watch.__exit__(None, None, None)
        vars(optimizer)[_MIXES] = watch.found
        if watch.found:
            _refuse(optimizer)


def _is_running(frame: Any) -> bool:
    return any(each is frame for each, _ in traceback.walk_stack(None))


def _refuse(optimizer: Optimizer) -> NoReturn:
    raise ShardwiseError(
        f"{type(optimizer).__name__} takes dot products or norms across all parameters, and on a pipeline each rank "
        "has only its own stages'. Use a mesh without pp, or an optimizer that steps each parameter alone."
    )
