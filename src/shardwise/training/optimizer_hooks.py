"""Watches the steps of PyTorch's optimizers: it looks after one that was made early, and speeds up Adam on the CPU."""

import functools
from typing import Any

import torch
from torch.optim import Adam, AdamW
from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from shardwise.tensor.dtensor import DTensor

REPLACED = "_shardwise_replaced"  # on a traced module's parameter that its Pipe no longer shares: its name
ELSEWHERE = "_shardwise_elsewhere"  # on what was a parameter, and now stands in for another stage's
_SEEN = "_shardwise_seen"  # on an optimizer: the value of `_placings` when its state was last looked at
_FUSING = "_shardwise_fusing"  # on an optimizer: the groups that are fused by our choice, for the running step
_MOMENTS = ("exp_avg", "exp_avg_sq", "max_exp_avg_sq")
_placings = 0


@functools.cache
def watch_optimizers() -> None:
    register_optimizer_step_pre_hook(_refuse_replaced)
    register_optimizer_step_pre_hook(shard_early_state)
    register_optimizer_step_pre_hook(_fuse)
    register_optimizer_step_post_hook(_unfuse)


def note_new_parameters() -> None:
    global _placings
    _placings += 1


def held_parameters(group: dict[str, Any]) -> list[Any]:
    """An optimizer that was made before its parameters were placed also lists those of other stages."""
    return [parameter for parameter in group["params"] if ELSEWHERE not in vars(parameter)]


def shard_early_state(optimizer: Optimizer, *_: Any) -> None:
    """State that an optimizer made while a parameter was still plain is sharded as the parameter now is."""
    if vars(optimizer).get(_SEEN) == _placings:
        return
    vars(optimizer)[_SEEN] = _placings
    for parameter, state in list(optimizer.state.items()):
        if isinstance(parameter, torch.Tensor) and ELSEWHERE in vars(parameter):
            del optimizer.state[parameter]
        elif isinstance(parameter, DTensor) and parameter.ndim:
            for key, value in state.items():
                if type(value) is torch.Tensor and value.shape == parameter.shape:
                    state[key] = torch.empty_like(parameter, dtype=value.dtype).copy_(value)


def _refuse_replaced(optimizer: Optimizer, *_: Any) -> None:
    """An optimizer that holds the replaced parameters would step for ever and train nothing."""
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    name = vars(parameters[0]).get(REPLACED) if parameters else None
    if name is not None and all(parameter.grad is None for parameter in parameters):
        raise ValueError(
            f"This optimizer holds {name} of the traced module, but sw.parallelize gave the Pipe new parameters. "
            "Make the optimizer after that call."
        )


def _fuse(optimizer: Optimizer, *_: Any) -> None:
    """Where the user leaves the choice open, takes PyTorch's kernel that passes over a shard once, not eight times."""
    if type(optimizer) not in (Adam, AdamW) or torch.compiler.is_compiling():
        return
    _unfuse(optimizer)  # the last step may have raised
    for group in optimizer.param_groups:
        fitting = (_fits(each, optimizer.state.get(each, {})) for each in held_parameters(group))
        if _leaves_choice_open(group) and all(fitting):
            if _FUSING not in vars(optimizer):  # so that no saved state holds our choice, even in mid-step
                optimizer.register_state_dict_pre_hook(_unfuse)
            vars(optimizer).setdefault(_FUSING, []).append(group)
            group["fused"] = True


def _unfuse(optimizer: Optimizer, *_: Any) -> None:
    groups = vars(optimizer).get(_FUSING)
    while groups:
        groups.pop()["fused"] = None


def _leaves_choice_open(group: dict[str, Any]) -> bool:
    numbers = (group["lr"], *group["betas"], group["eps"], group["weight_decay"])
    chosen = (
        group["fused"] is not None or group["foreach"] is not None or group["capturable"] or group["differentiable"]
    )
    distinct = len(set(map(id, group["params"]))) == len(group["params"])  # the kernels count a repeat's steps apart
    return not chosen and distinct and all(isinstance(number, int | float) for number in numbers)


def _fits(parameter: Any, state: dict[str, Any]) -> bool:
    """Half types are left out: the fused kernel rounds them less often, so its result would be another one."""
    if not isinstance(parameter, DTensor):
        return False
    shard, layout = parameter._local, parameter._layout
    dtype = shard.dtype
    if not shard.is_cpu or dtype not in (torch.float32, torch.float64) or layout.partial:
        return False
    if shard.grad is not None or shard.grad_dtype is not dtype:  # the gradient is a partial sum, or of another dtype
        return False
    if "step" in state and getattr(state["step"], "dtype", None) not in (torch.float32, torch.float64):
        return False
    for name in _MOMENTS:
        moment = state.get(name, parameter)
        if moment is not parameter and not (
            isinstance(moment, DTensor) and moment._layout.matches(layout) and moment._local.dtype is dtype
        ):
            return False
    return True
