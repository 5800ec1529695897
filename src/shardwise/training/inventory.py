"""Lists what a model has right now, for saving and loading it, also if it is only wrapped round the one on the mesh."""

import dataclasses

import torch
from torch import nn

from shardwise._torch.modules import without_wrappers
from shardwise.collectives import all_gather_object
from shardwise.training.state import STATE_ATTRIBUTE, State, TensorInfo, tensor_infos


def states_in(model: nn.Module) -> list[State]:
    """Those of the models on a mesh that `model` is or holds."""
    return [vars(module)[STATE_ATTRIBUTE] for module in model.modules() if STATE_ATTRIBUTE in vars(module)]


def inventory(model: nn.Module) -> State | None:
    """A State for all of `model`, under names without wrappers. None unless its parts on a mesh have the same ranks.

    Every rank must call it.
    """
    states = states_in(model)
    if len({(state.everyone, state.pipeline) for state in states}) != 1:
        return None
    paths = {module: name and f"{name}." for name, module in model.named_modules()}
    placed: list[TensorInfo] = []
    holders: dict[tuple[nn.Module, str], tuple[int, ...]] = {}
    for state in states:
        state.refresh()
        prefix = paths[state.model]
        placed += (_renamed(info, prefix) for info in state.infos if info.is_parameter)
        holders |= {info.slots[0]: info.holders for info in state.infos}
    state, slots = states[0], {slot for info in placed for slot in info.slots}
    rest = [_renamed(info, "") for info in tensor_infos(model) if slots.isdisjoint(info.slots)]
    for info in rest:  # the loss is all that can use an outer model's own parameters on a pipeline
        info.holders = holders.get(info.slots[0], (state.last_stage,))
    return dataclasses.replace(state, model=model, infos=placed + _of_all_stages(state, rest))


def plain_inventory(model: nn.Module) -> list[TensorInfo]:
    return [_renamed(info, "") for info in tensor_infos(model)]


def _renamed(info: TensorInfo, prefix: str) -> TensorInfo:
    return dataclasses.replace(info, names=[without_wrappers(prefix + name) for name in info.names])


def _of_all_stages(state: State, infos: list[TensorInfo]) -> list[TensorInfo]:
    """A forward may register or resize a buffer, which only its own stage then knows."""
    if state.pipeline.size == 1:
        return infos
    own = {info.names[0]: info for info in infos}
    told = [(info.names, tuple(info.shape), info.dtype, info.saved, info.holders) for info in infos]
    found: dict[str, TensorInfo] = {}
    for stage, report in enumerate(all_gather_object(told, group=state.pipeline)):
        for names, shape, dtype, saved, holders in report:
            if names[0] not in found or stage == holders[0]:
                mine = own.get(names[0]) or TensorInfo(torch.Size(shape), dtype, False, names, held=False)
                found[names[0]] = dataclasses.replace(
                    mine, shape=torch.Size(shape), dtype=dtype, saved=saved, holders=(stage,)
                )
    return list(found.values())
