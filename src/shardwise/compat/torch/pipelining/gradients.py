"""What happens to the stages' gradients round a step: replicas are summed once, at its end."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge

from shardwise._torch.tensors import has_accumulation_hooks
from shardwise.compat.torch.pipelining.replicas import average_gradients, ddp_wrappers, has_fsdp, reduce_gradients
from shardwise.compat.torch.pipelining.stage import PipelineStage
from shardwise.pipelining.executor import Weights
from shardwise.pipelining.pipe import Stage
from shardwise.pipelining.schedule import Schedule
from shardwise.tensor import DTensor
from shardwise.tensor.grad_reduction import deferred


def needs_whole_backward(stage: PipelineStage) -> bool:
    """Whether something else than autograd makes the stage's weight gradients, or fetches its weights."""
    return stage.dw_builder is not None or has_fsdp(stage.submod)


@contextlib.contextmanager
def reduced_once(stages: Sequence[PipelineStage], schedule: Schedule) -> Iterator[Weights]:
    """Is entered round a step with backward. It gives the weights whose gradients may be added past autograd."""
    parameters = list({id(each): each for stage in stages for each in stage.submod.parameters()}.values())
    wrapped = [each for stage in stages for each in ddp_wrappers(stage.submod)]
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
            reduce_gradients([parameter], "sum", ranks)
    finally:
        for parameter, _, earlier in shared:
            if earlier is not None:
                parameter.grad = earlier if parameter.grad is None else earlier.add_(parameter.grad)
    for module in wrapped:
        average_gradients(module)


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
