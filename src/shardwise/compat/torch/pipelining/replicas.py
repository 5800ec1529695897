"""Reduces the gradients of plain parameters that several ranks hold."""

import sys
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from shardwise import collectives
from shardwise._torch.process_groups import changes_how_ddp_reduces
from shardwise.tensor import DTensor


def has_fsdp(module: nn.Module) -> bool:
    fsdp = sys.modules.get("torch.distributed.fsdp")
    wrappers = (fsdp.FSDPModule, fsdp.FullyShardedDataParallel) if fsdp else ()
    return any(isinstance(part, wrappers) for part in module.modules())


def ddp_wrappers(module: nn.Module) -> list[DistributedDataParallel]:
    """The DDP wrappers in `module`. They run under `no_sync`, and `average_gradients` does their work."""
    wrappers = [part for part in module.modules() if isinstance(part, DistributedDataParallel)]
    if any(map(changes_how_ddp_reduces, wrappers)):
        raise NotImplementedError("A stage's DDP cannot have a communication hook or static_graph=True. Remove it.")
    return wrappers


def average_gradients(wrapper: DistributedDataParallel) -> None:
    own = [each for name, each in wrapper.module.named_parameters() if name not in wrapper.parameters_to_ignore]
    reduce_gradients([each for each in own if each.requires_grad], "avg", wrapper.process_group)


@torch.no_grad()
def reduce_gradients(parameters: list[Any], op: str, group: Any) -> None:
    """A parameter that only some ranks have used gets zeros from the others."""
    used = collectives.all_gather_object([each.grad is not None for each in parameters], group=group)
    grads = []
    for parameter, *anywhere in zip(parameters, *used, strict=True):
        if any(anywhere):
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
            grads.append(parameter.grad.to_local() if isinstance(parameter, DTensor) else parameter.grad)
    if grads:
        collectives.all_reduce(grads, op, group=group, out=grads, bucket_mb=64)
