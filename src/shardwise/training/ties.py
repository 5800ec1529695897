"""Sums the gradients of parameters that several ranks of a pipeline hold."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager

import torch

from shardwise import collectives
from shardwise.training.state import State


def tied_with_gradients(state: State) -> list[str]:
    """The names of the tied parameters that this rank's stages reached."""
    tied = ((entry, parameter) for entry, parameter in state.parameters() if len(entry.holders) > 1)
    return [entry.names[0] for entry, parameter in tied if parameter.grad is not None]


@torch.no_grad()
def sum_tied(state: State, reached: Collection[str]) -> None:
    """`reached` names those that any rank reached. The others keep no gradient, as on one device."""
    pieces: dict[tuple[int, ...], list[torch.Tensor]] = {}
    for entry, parameter in state.parameters():
        if entry.names[0] in reached:
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
            pieces.setdefault(entry.holders, []).append(parameter.grad._local)
    for holders, gradients in sorted(pieces.items()):  # in one order, since the sets of holders overlap
        collectives.all_reduce(gradients, group=[state.pipeline.ranks[place] for place in holders], out=gradients)


@contextmanager
def earlier_gradients_aside(state: State) -> Iterator[None]:
    """Meanwhile `.grad` holds only this step's, so that summing or rescaling it leaves earlier steps' alone."""
    parameters = [parameter for _, parameter in state.parameters()]
    earlier = [parameter.grad for parameter in parameters]
    for parameter, gradient in zip(parameters, earlier, strict=True):
        if gradient is not None:
            parameter.grad = None
    try:
        yield
    except BaseException:
        for parameter, gradient in zip(parameters, earlier, strict=True):
            parameter.grad = gradient
        raise
    with torch.no_grad():
        for parameter, gradient in zip(parameters, earlier, strict=True):
            if gradient is not None:
                parameter.grad = gradient if parameter.grad is None else gradient.add_(parameter.grad)
