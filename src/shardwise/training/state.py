"""What `parallelize` knows about a model that it has put on a mesh."""

from dataclasses import dataclass, field
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from shardwise.mesh import DeviceMesh
from shardwise.transport.group import Group

STATE_ATTRIBUTE = "_shardwise_state"


@dataclass(eq=False)
class Entry:
    """One parameter or buffer of the whole model, which this rank may or may not hold."""

    shape: torch.Size
    dtype: torch.dtype
    is_parameter: bool
    names: list[str] = field(default_factory=list)  # more than one if it is tied
    slots: list[tuple[nn.Module, str]] = field(default_factory=list)  # the module and attribute of each name
    saved: bool = True  # False for a buffer that state dicts leave out
    holders: tuple[int, ...] = (0,)  # places on the pp axis; the first is the one whose copy counts
    held: bool = True

    @property
    def tensor(self) -> Tensor | None:
        """This rank's parameter or buffer, if it is one of the holders."""
        return getattr(*self.slots[0]) if self.held else None


@dataclass(eq=False)
class State:
    """A model and its place on a mesh."""

    model: nn.Module
    mesh: DeviceMesh
    compute_mesh: DeviceMesh  # the ranks that share this rank's place on the pp axis
    everyone: Group
    pipeline: Group
    compute: Group
    device: torch.device
    entries: list[Entry]

    def parameters(self) -> list[tuple[Entry, Any]]:
        """The parameters that this rank holds, each a DTensor."""
        return [(entry, getattr(*entry.slots[0])) for entry in self.entries if entry.held and entry.is_parameter]

    def __reduce_ex__(self, protocol: object) -> NoReturn:
        raise TypeError(
            "A model on a mesh cannot be copied or pickled. Copy it before sw.parallelize, or keep its weights with "
            "model.full_state_dict() or sw.save."
        )


def state_of(model: nn.Module) -> State:
    state = getattr(model, "__dict__", {}).get(STATE_ATTRIBUTE)
    if not isinstance(state, State):
        raise TypeError(f"This {type(model).__name__} is not on a mesh. Pass the model that sw.parallelize returned.")
    return state


def list_entries(model: nn.Module) -> list[Entry]:
    """The parameters and then the buffers of a whole model. Ties are found by identity."""
    saved = model.state_dict(keep_vars=True).keys()
    found: dict[int, Entry] = {}
    for is_parameter, named in ((True, model.named_parameters), (False, model.named_buffers)):
        for name, tensor in named(remove_duplicate=False):
            if nn.parameter.is_lazy(tensor):
                raise ValueError(f"{name} has no shape yet. Run the model once before sw.parallelize.")
            entry = found.setdefault(id(tensor), Entry(tensor.shape, tensor.dtype, is_parameter, saved=is_parameter))
            path, _, attribute = name.rpartition(".")
            entry.names.append(name)
            entry.slots.append((model.get_submodule(path), attribute))
            entry.saved |= name in saved
    return list(found.values())
