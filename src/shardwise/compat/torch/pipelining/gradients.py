"""What happens to the stages' gradients round a step: replicas are summed once, at its end."""

import contextlib
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge
from torch.nn.parallel import DistributedDataParallel

from shardwise import collectives
from shardwise._torch.process_groups import changes_how_ddp_reduces
from shardwise._torch.tensors import has_accumulation_hooks
from shardwise.compat.torch.pipelining.stage import PipelineStage
from shardwise.pipelining.executor import Weights
from shardwise.pipelining.pipe import Stage
from shardwise.pipelining.schedule import Schedule
from shardwise.tensor import DTensor
from shardwise.tensor.grad_reduction import deferred


def needs_whole_backward(stage: PipelineStage) -> bool:
    """Whether something else than autograd makes the stage's weight gradients, or fetches its weights."""
    fsdp = sys.modules.get("torch.distributed.fsdp")
    wrappers = (fsdp.FSDPModule, fsdp.FullyShardedDataParallel) if fsdp else ()
    return stage.dw_builder is not None or any(isinstance(part, wrappers) for part in stage.submod.modules())


@contextlib.contextmanager
def reduced_once(stages: Sequence[PipelineStage], schedule: Schedule) -> Iterator[Weights]:
    """Is entered round a step with backward. It gives the weights whose gradients may be added past autograd."""
    parameters = list({id(each): each for stage in stages for each in stage.submod.parameters()}.values())
    parts = [part for stage in stages for part in stage.submod.modules()]
    wrapped = [part for part in parts if isinstance(part, DistributedDataParallel)]
    if any(map(changes_how_ddp_reduces, wrapped)):
        raise NotImplementedError("A stage's DDP cannot have a communication hook or static_graph=True. Remove it.")
    shared = [(each, ranks, each.grad) for each, ranks in _shared(stages, schedule)]
    for parameter, _, _ in shared:
        parameter.grad = None
    try:
        with contextlib.ExitStack() as stack:
            for module in wrapped:
                stack.enter_context(module.no_sync())
            stack.enter_context(deferred(each for each in parameters if isinstance(each, DTensor)))
            unwatched = [] if any(map(needs_whole_backward, stages)) else filter(None, map(_unwatched, parameters))
            yield Weights(set(unwatched))
        for parameter, ranks, _ in shared:
            _reduce([parameter], "sum", ranks)
    finally:
        for parameter, _, earlier in shared:
            if earlier is not None:
                parameter.grad = earlier if parameter.grad is None else earlier.add_(parameter.grad)
    for module in wrapped:
        own = [each for name, each in module.module.named_parameters() if name not in module.parameters_to_ignore]
        _reduce([each for each in own if each.requires_grad], "avg", module.process_group)


def _unwatched(parameter: Tensor) -> int | None:
    """The id of a matrix's shard, if no hook waits for autograd to add to its gradient."""
    if parameter.ndim != 2 or not parameter.requires_grad:
        return None
    if isinstance(parameter, DTensor):
        return None if parameter._leaf.hooks else id(parameter._local)
    if type(parameter) is not nn.Parameter or has_accumulation_hooks(parameter):
        return None
    # The node that adds to the gradient lasts only while somebody holds it, as one who has put a hook on it must.
    mark = _notes(parameter)["shardwise"] = object()
    return None if _notes(parameter).get("shardwise") is mark else id(parameter)


def _notes(leaf: Tensor) -> Any:
    return get_gradient_edge(leaf).node.metadata


def _shared(stages: Sequence[PipelineStage], schedule: Schedule) -> Iterator[tuple[nn.Parameter, list[int]]]:
    """The parameters of a traced module that other ranks' stages use too, each with all the ranks that hold it."""
    own = {stage.stage_index: stage for stage in stages}
    for names in stages[0]._pipe.shared if stages[0]._pipe is not None else ():
        ranks = sorted({stages[0]._members.ranks[schedule.rank_of(index)] for index in names})
        index = next((index for index in names if index in own), None)
        if index is not None and len(ranks) > 1:
            traced = next(part for part in own[index].submod.modules() if isinstance(part, Stage))
            if (parameter := traced.get_parameter(names[index])).requires_grad:
                yield parameter, ranks


@torch.no_grad()
def _reduce(parameters: list[Any], op: str, group: Any) -> None:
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
