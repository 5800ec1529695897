"""Watches the steps of PyTorch's optimizers: it refuses one that would train nothing, and speeds up Adam on the CPU."""

import functools
from typing import Any

import torch
from torch.optim import Adam, AdamW
from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from shardwise.tensor.dtensor import DTensor

REPLACED = "_shardwise_replaced"  # on a parameter that parallelize has replaced: its name
_FUSING = "_shardwise_fusing"  # on an optimizer: the groups that are fused by our choice, for the running step
_MOMENTS = ("exp_avg", "exp_avg_sq", "max_exp_avg_sq")


@functools.cache
def watch_optimizers() -> None:
    register_optimizer_step_pre_hook(_refuse_replaced)
    register_optimizer_step_pre_hook(_fuse)
    register_optimizer_step_post_hook(_unfuse)


def _refuse_replaced(optimizer: Optimizer, *_: Any) -> None:
    """An optimizer that holds the replaced parameters would step for ever and train nothing."""
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    name = vars(parameters[0]).get(REPLACED) if parameters else None
    if name is not None and all(parameter.grad is None for parameter in parameters):
        raise ValueError(
            f"This optimizer holds {name} as it was before sw.parallelize, which made new parameters. "
            "Make the optimizer after that call."
        )


def _fuse(optimizer: Optimizer, *_: Any) -> None:
    """Where the user leaves the choice open, takes PyTorch's kernel that passes over a shard once, not eight times."""
    if type(optimizer) not in (Adam, AdamW) or torch.compiler.is_compiling():
        return
    _unfuse(optimizer)  # the last step may have raised
    for group in optimizer.param_groups:
        if _leaves_choice_open(group) and all(_fits(each, optimizer.state.get(each, {})) for each in group["params"]):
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
    if not shard.is_cpu or shard.dtype not in (torch.float32, torch.float64) or layout.partial:
        return False
    if shard.grad is not None or shard.grad_dtype != shard.dtype:  # the gradient is a partial sum, or of another dtype
        return False
    if "step" in state and getattr(state["step"], "dtype", None) not in (torch.float32, torch.float64):
        return False
    moments = [state[name] for name in _MOMENTS if name in state]
    return all(
        isinstance(each, DTensor) and each._layout.matches(layout) and each.dtype == shard.dtype for each in moments
    )
