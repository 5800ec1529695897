"""Copies a model that is on a mesh, without communicating."""

import copy
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from shardwise._torch.modules import remove_forward_hooks
from shardwise.tensor.layout import Layout
from shardwise.training.state import State, TensorInfo

NO_PICKLE = (
    "A model on a mesh cannot be pickled or shallowly copied, since a rank holds only its shards. Use copy.deepcopy, "
    "or keep its weights with model.full_state_dict() or sw.save."
)


def bare_copy(state: State, hooks: range, value_of: Callable[[TensorInfo], Tensor], memo: dict[int, Any]) -> nn.Module:
    """A plain model with these values, and without the forward hooks `hooks`. Our methods must be off the model."""
    values = []
    for info in state.infos:
        value = value_of(info)
        if info.is_parameter:
            value = nn.Parameter(
                value, info.dtype.is_floating_point if info.tensor is None else info.tensor.requires_grad
            )
        values.append(value)
        memo |= {id(getattr(*slot)): value for slot in info.slots}
    for module in state.model.modules():
        for table in (module._forward_pre_hooks, module._forward_hooks):
            memo |= {id(hook): hook for key, hook in table.items() if key in hooks}
    twin = copy.deepcopy(state.model, memo)
    remove_forward_hooks(twin.modules(), hooks)
    for info, value in zip(state.infos, values, strict=True):
        for module, attribute in () if info.held else info.slots:  # stand-ins are attributes, and no parameters
            setattr(memo[id(module)], attribute, value)
    return twin


def weightless(info: TensorInfo) -> Tensor:
    return (
        torch.empty(info.shape, dtype=info.dtype, device="meta")
        if info.is_parameter
        else getattr(*info.slots[0]).clone()
    )


class Shards:
    """Gives a copy's rank the original's shards, as a `Reader` gives those of a file."""

    def __init__(self, original: State) -> None:
        self._infos = {info.names[0]: info for info in original.infos}

    def keeps(self, info: TensorInfo) -> bool:
        return False

    def __call__(self, info: TensorInfo, layout: Layout | None) -> Tensor:
        tensor = getattr(*self._infos[info.names[0]].slots[0])
        return (tensor if layout is None else tensor._local).detach().clone()


class Copier:
    """The model's `__reduce_ex__`. Wrappers that forward attributes would take a `__deepcopy__` for their own."""

    def __init__(self, make_copy: Callable[[dict[int, Any]], nn.Module]) -> None:
        self._make_copy = make_copy

    def __call__(self, protocol: object) -> tuple[Any, ...]:
        return _copied, (self,)

    def __deepcopy__(self, memo: dict[int, Any]) -> nn.Module:
        return self._make_copy(memo)

    def __reduce_ex__(self, protocol: object) -> NoReturn:
        raise TypeError(NO_PICKLE)


def _copied(model: Any) -> nn.Module:
    if isinstance(model, Copier):
        raise TypeError(NO_PICKLE)
    return model
