"""Gives values to the tensors of a model on the meta device that its weight files lack."""

import copy
import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from shardwise.errors import CheckpointError
from shardwise.training.models import huggingface
from shardwise.training.state import TensorInfo

_INITIALISERS = ("reset_parameters", "reset_buffers", "init_weights")  # the usual names in other models
_SEED = 0


@torch.no_grad()
def initial_values(
    model: nn.Module, infos: Sequence[TensorInfo], wanted: Sequence[TensorInfo]
) -> dict[TensorInfo, Tensor]:
    """What the model's own initialisation gives `wanted`, from a fixed seed, so that all ranks of all meshes agree.

    It runs on a twin of the model in which only `wanted` have memory.
    """
    if not wanted:
        return {}
    twins: dict[int, Any] = {}
    blanks = {info: _blank(info) for info in wanted}
    for info in infos:
        twin = blanks[info] if info in blanks else torch.empty(info.shape, dtype=info.dtype, device="meta")
        twins[id(getattr(*info.slots[0]))] = nn.Parameter(twin, False) if info.is_parameter else twin
    twin_model = copy.deepcopy(model, twins)
    paths = {
        ".".join(name.split(".")[:depth])
        for info in wanted
        for name in info.names
        for depth in range(name.count(".") + 1)
    }
    with torch.random.fork_rng([]), torch.device("cpu"):
        torch.default_generator.manual_seed(_SEED)
        _initialise("", twin_model, None, paths)
    values = {info: functools.reduce(getattr, info.names[0].split("."), twin_model) for info in wanted}
    for info, value in values.items():
        if not isinstance(value, Tensor) or value.is_meta or _has_blanks(value):
            raise CheckpointError(
                f"{info.names[0]} is on the meta device and not among the weights, and nothing in the model sets it. "
                "Give its module a reset_parameters() that does, or give it real values before sw.parallelize."
            )
    return values  # type: ignore[return-value]


def _blank(info: TensorInfo) -> Tensor:
    """Holds a value that no initialisation would leave: NaN, or else bytes of 0x55."""
    blank = torch.empty(info.shape, dtype=info.dtype, device="cpu")
    if blank.is_floating_point() or blank.is_complex():
        return blank.fill_(torch.nan)
    blank.view(-1).view(torch.uint8).fill_(0x55)
    return blank


def _has_blanks(value: Tensor) -> bool:
    if value.is_floating_point() or value.is_complex():
        return bool(value.isnan().any())
    return bool(value.numel() and (value.contiguous().view(-1).view(torch.uint8) == 0x55).all())


def _initialise(path: str, module: Any, owner: Any, paths: set[str]) -> None:
    """Children come first, since a parent may overrule them. `owner` is the transformers model that `module` is in."""
    owner = module if huggingface.is_transformers_model(module) else owner
    for key, child in module.named_children():
        if (inner := f"{path}.{key}" if path else key) in paths:
            _initialise(inner, child, owner, paths)
    for method in _INITIALISERS if owner is None else ():
        if hasattr(type(module), method):
            getattr(module, method)()
    huggingface.init_weights(module, owner)
