"""Remembers how a value was made from the batch, so that it can be made again for all microbatches at once.

Counts of labels, `mask.all()` and normalized rewards relate samples, but need no model. Replaying their few ops on
the whole batch gives them in the first microbatch already, and so saves a pass. A recipe costs little until used.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from shardwise._torch.tensors import version
from shardwise.tensor.dtensor import DTensor, wrap
from shardwise.training.microbatching.axis import is_timed
from shardwise.training.microbatching.ops import mapped, tensors_in

_DEEPEST = 64  # a longer chain is a model, not a preparation of the batch
_LARGEST_CONSTANT = 1 << 20
_PLAIN_VALUES = (int, float, complex, str, type(None), type(...), torch.dtype, torch.device, torch.memory_format)


class Recipe:
    """Gives a value on the mesh without time, or None if that is not known. Nobody may write to it."""

    def __init__(self, make: Callable[[], Any], depth: int = 0) -> None:
        self._make, self.depth = make, depth
        self._value: Any = None

    def value(self) -> Any:
        if self._value is None:
            self._value = self._make()
        return self._value


class _NoRecipeError(Exception):
    pass


def attach(tensor: DTensor, recipe: Recipe) -> DTensor:
    tensor._recipe = recipe, version(tensor._local)
    return tensor


def recipe_of(tensor: DTensor) -> Recipe | None:
    """A write through any view of the tensor outdates it."""
    if tensor._recipe is None or tensor._mirror is not None:
        return None
    recipe, made = tensor._recipe
    return recipe if made is not None and made == version(tensor._local) else None


def prepare(
    func: Any, args: tuple[Any, ...], kwargs: dict[str, Any], in_place: bool, copies: bool
) -> Callable[[list[Tensor]], None] | None:
    """Call it before the op. It gives a function that attaches recipes to the op's outputs, or to its target.

    Small plain operands are copied. With `copies`, so are small DTensors that have no recipe of their own.
    """
    if in_place and not isinstance(args[0], Tensor):  # the targets in a list may be views of each other
        return None
    depth = 0

    def ingredient(value: Any) -> Any:
        nonlocal depth
        if type(value) is DTensor and (recipe := recipe_of(value)) is not None:
            depth = max(depth, recipe.depth + 1)
            return recipe
        if isinstance(value, Tensor):
            return _copy_of(value, copies)
        if not all(isinstance(each, _PLAIN_VALUES) for each in _bounds(value)):
            raise _NoRecipeError
        return value

    try:
        ingredients = mapped(ingredient, (args, kwargs), Any)
    except _NoRecipeError:
        return None
    outputs = Recipe(functools.partial(_replay, func, ingredients, in_place))

    def output(place: int, dtype: torch.dtype) -> Any:
        found = outputs.value()
        return found[place] if found and found[place].dtype == dtype else None  # autocast may have changed since

    def attach_all(tensors: list[Tensor]) -> None:
        for place, tensor in enumerate(tensors):
            if type(tensor) is DTensor:
                attach(tensor, Recipe(functools.partial(output, place, tensor.dtype), depth))

    return attach_all if depth < _DEEPEST else None


def _bounds(value: Any) -> tuple[Any, ...]:
    return (value.start, value.stop, value.step) if type(value) is slice else (value,)


def _copy_of(tensor: Tensor, copies: bool) -> Recipe:
    if type(tensor) is Tensor and tensor.numel() <= _LARGEST_CONSTANT and (copies or not tensor.requires_grad):
        copy = tensor.detach().clone()
    elif type(tensor) is DTensor and copies and tensor.numel() <= _LARGEST_CONSTANT and not is_timed(tensor):
        copy = wrap(tensor._local.detach().clone(), tensor._layout.timeless)
    else:
        raise _NoRecipeError
    return Recipe(lambda: copy)


@torch.no_grad()
def _replay(func: Any, ingredients: Any, in_place: bool) -> list[Tensor] | None:
    if any(recipe.value() is None for recipe in tensors_in(ingredients, Recipe)):
        return None
    args, kwargs = mapped(Recipe.value, ingredients, Recipe)
    if not in_place:
        return tensors_in((func(*args, **kwargs),))
    func(target := args[0].clone(), *args[1:], **kwargs)
    return [target]
