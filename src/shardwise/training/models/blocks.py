"""Finds a model's repeated blocks, from its structure alone, so that they are the same on every mesh."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import nn
from torch.nn.utils.parametrize import ParametrizationList

from shardwise.training.models.huggingface import is_transformers_model

_SMALLEST_LIST = 0.1  # beside the largest list; a smaller one is a head or an adapter


class Block(NamedTuple):
    name: str
    parent: nn.Module
    key: str  # in the parent
    module: nn.Module


def find_blocks(model: nn.Module) -> list[Block]:
    """The members of the model's outermost lists of modules, in the order of their definition.

    A model without lists may hold its blocks as attributes: they are the largest set of siblings of one class.
    """
    lists = dict(_outermost_lists("", model))
    if not lists:
        return max(_siblings_of_one_class(model), key=lambda alike: sum(size_of(b.module) for b in alike), default=[])
    if len(lists) > 1:
        sizes = {name: size_of(module) for name, module in lists.items()}
        least, decoder = _SMALLEST_LIST * max(sizes.values()), _text_decoder(model)
        lists = {name: module for name, module in lists.items() if sizes[name] >= least or module is decoder}
    return [block for name, module in lists.items() for block in _members(name, module)]


def _text_decoder(model: nn.Module) -> nn.Module | None:
    """A language model's layers are blocks however large its towers for images and sound are."""
    core: Any = next(filter(is_transformers_model, model.modules()), None)
    try:
        return max((each for each in core.get_decoder().children() if isinstance(each, nn.ModuleList)), key=size_of)
    except (AttributeError, NotImplementedError, ValueError):  # there is no such model, decoder or list
        return None


def size_of(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())


def _has_weights(module: nn.Module) -> bool:
    return any(parameter.numel() for parameter in module.parameters())


def _children(name: str, module: nn.Module) -> list[Block]:
    # named_children would skip the second mention of one module.
    children = module._modules.items()
    return [Block(f"{name}.{key}" if name else key, module, key, child) for key, child in children if child is not None]


def _siblings_of_one_class(model: nn.Module) -> Iterator[list[Block]]:
    for name, module in model.named_modules():
        children = [child for child in _children(name, module) if _has_weights(child.module)]
        for kind in dict.fromkeys(type(child.module) for child in children):
            alike = [child for child in children if type(child.module) is kind]
            if len(alike) > 1:
                yield alike


def _is_uniform(module: nn.Module) -> bool:
    return len({type(child) for child in module.children() if _has_weights(child)}) == 1


def _outermost_lists(name: str, module: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    if any(isinstance(child, ParametrizationList) for child in module.children()):  # which make weights
        return
    is_list = isinstance(module, nn.ModuleList | nn.Sequential)
    if is_list or (isinstance(module, nn.ModuleDict) and _is_uniform(module)):
        if _has_weights(module):
            yield name, module
    else:
        for child in _children(name, module):
            yield from _outermost_lists(child.name, child.module)


def _members(name: str, container: nn.Module) -> list[Block]:
    """A list's blocks. A member that cannot be called, or is the trunk between other layers, gives its own."""
    wraps_one = isinstance(container, nn.Sequential) and sum(map(_has_weights, container)) == 1
    trunk_size = size_of(container) / 2 if wraps_one or not _is_uniform(container) else math.inf
    blocks = []
    for child in _children(name, container):
        if isinstance(child.module, nn.ModuleList | nn.ModuleDict):
            blocks += _members(child.name, child.module)
            continue
        is_trunk = trunk_size < math.inf and size_of(child.module) > trunk_size
        inner = _outermost_lists(child.name, child.module) if is_trunk else ()
        repeated = [found for found in inner if _is_uniform(found[1]) and size_of(found[1]) > trunk_size / 2]
        blocks += [block for found in repeated for block in _members(*found)] or [child]
    return blocks
