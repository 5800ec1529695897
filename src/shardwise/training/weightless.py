"""Copies a model without its weights, for the dry runs from which plans are made."""

import copy
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from shardwise._torch.modules import module_hook_tables

_TABLES = frozenset([dict, OrderedDict, set])


def weightless_copy(
    model: nn.Module,
    parameter: Callable[[str, Tensor], Tensor],
    other: Callable[[Tensor], Tensor],
    *,
    hooks: bool,
) -> nn.Module:
    """`parameter` gives each parameter's stand-in from its first name, and `other` that of a buffer or an attribute.

    With `hooks` the copy acts as the model does: it keeps the hooks and any `forward` that was set on a module, and it
    shares the configs, so that later changes to them count.
    """
    copies: dict[int, Any] = {id(each): parameter(name, each) for name, each in model.named_parameters()}
    for module in model.modules():
        attributes = vars(module)
        for value in (*attributes.values(), *module._buffers.values()):
            if type(value) in _TABLES and not value:  # a module has a dozen, which deepcopy is slow at
                copies[id(value)] = type(value)()
            elif isinstance(value, Tensor) and id(value) not in copies:
                copies[id(value)] = other(value)
        if not hooks:
            copies |= {id(table): type(table)() for table in module_hook_tables(module) if table}
            if "forward" in attributes:
                copies[id(module.forward)] = None
        elif "config" in attributes:
            copies[id(module.config)] = module.config
    twin = copy.deepcopy(model, copies)
    for module in () if hooks else twin.modules():
        vars(module).pop("forward", None)
    return twin
