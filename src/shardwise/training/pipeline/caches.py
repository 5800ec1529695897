"""Lets each stage keep its own part of a key-value cache.

Models ask any layer of a cache for its length, so every rank has the whole structure, with its numbers and its small
tensors. Only the stage that wrote a large tensor has its values. The others have a stand-in that takes no memory.
A stage works on a copy, so a call that fails or runs again leaves the caller's cache as it was.
"""

import copy
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import cloudpickle
import torch
from torch import Tensor

from shardwise._torch.saving import write_count
from shardwise.tensor.dtensor import DTensor
from shardwise.training.microbatching.taint import Level, Taint, mark, taint_of
from shardwise.training.pipeline.stubs import Source
from shardwise.trees import Path

_OWNERS = "_shardwise_owners"  # on a cache: by the path of each large tensor, the stage that has its values


@dataclass(frozen=True)
class _Large:
    """Describes a tensor. Without a stage, it is the one that the caller gave."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    stage: int | None

    def filled(self, value: float, device: torch.device) -> Tensor:
        value = value if self.dtype.is_floating_point else 0
        return torch.full((), value, dtype=self.dtype, device=device).expand(self.shape)


@dataclass(frozen=True)
class Outline:
    """A cache without its large tensors, as it travels."""

    pickled: bytes
    _is_tree_leaf = True


class StageCache:
    """The cache in one stage's forward: a copy of the `given` one, or else the one that the model has made."""

    def __init__(self, given: Any, stage: int, device: torch.device) -> None:
        self._stage, self._device = stage, device
        self._owners: Mapping[Path, int] = {} if given is None else vars(given).get(_OWNERS, {})
        self._unowned: dict[Path, tuple[Tensor, int]] = {}
        self.cache = _mapped(self._copy, given)

    def _copy(self, path: Path, tensor: Tensor) -> Tensor:
        if self._owners.get(path, self._stage) != self._stage:
            return self._stand_in(_Large(tuple(tensor.shape), tensor.dtype, self._owners[path]))
        with torch.inference_mode(False), torch.no_grad():  # so that its writes are counted
            tensor = tensor.clone()
        if path not in self._owners:
            self._unowned[path] = tensor, _writes(tensor)
        return tensor

    def _stand_in(self, large: _Large) -> Tensor:
        return mark(large.filled(0, self._device), Taint(Level.MISSING, frozenset([Source("cache", large.stage or 0)])))

    def notice(self, caches: list[Any]) -> None:
        """Sees those that a block is passed."""
        self.cache = next(iter(caches), None) if self.cache is None else self.cache

    def outline(self, check: Callable[[Tensor], None]) -> Outline | None:
        def describe(path: Path, tensor: Tensor) -> Any:
            taint, stage = taint_of(tensor), self._stage
            causes: Any = [] if taint is None else list(taint.causes)
            if len(causes) == 1 and causes[0].kind == "cache":
                return _Large(tuple(tensor.shape), tensor.dtype, causes[0].number)
            check(tensor)
            if type(tensor) is Tensor and not (tensor.is_floating_point() and tensor.ndim):
                return tensor
            given, writes = self._unowned.get(path, (None, 0))
            is_given = given is tensor and writes == _writes(tensor)
            return _Large(tuple(tensor.shape), tensor.dtype, None if is_given else stage)

        return None if self.cache is None else Outline(cloudpickle.dumps(_mapped(describe, self.cache)))

    def catch_up(self, outline: Outline | None) -> None:
        """Makes the cache what the stage before has left."""
        if outline is not None and self.cache is not None:
            own = _tensors(self.cache)

            def fill(path: Path, large: _Large) -> Tensor:
                return own[path] if large.stage in (None, self._stage) else self._stand_in(large)

            vars(self.cache).update(vars(_loaded(outline, fill, self._device)))


def finished(outline: Outline, given: Any, stages: Mapping[int, StageCache], device: torch.device) -> Any:
    """The cache after a call, from the last stage's outline and this rank's stages. It is `given`, if there is one."""
    tensors: dict[int | None, Any] = {stage: _tensors(each.cache) for stage, each in stages.items()}
    tensors[None] = _tensors(given)
    owners: dict[Path, int] = {}

    def fill(path: Path, large: _Large) -> Tensor:
        if large.stage is not None:
            owners[path] = large.stage
        return tensors[large.stage][path] if large.stage in tensors else large.filled(torch.nan, device)

    cache = _loaded(outline, fill, device)
    vars(cache)[_OWNERS] = owners
    if given is not None:
        vars(given).update(vars(cache))
    return cache if given is None else given


def blank(cache: Any) -> Any:
    """A copy for a dry run, whose large tensors are plain zeros that depend on nothing."""

    def zeros(_: Path, tensor: Tensor) -> Tensor:
        if type(tensor) is Tensor and not tensor.is_floating_point():
            return torch.tensor(tensor.tolist(), dtype=tensor.dtype, device=tensor.device).view(tensor.shape)
        return torch.zeros(tensor.shape, dtype=tensor.dtype, device=tensor.device)

    return _mapped(zeros, cache)


def _loaded(outline: Outline, fill: Callable[[Path, _Large], Tensor], device: torch.device) -> Any:
    return _mapped(
        lambda path, each: fill(path, each) if type(each) is _Large else each.to(device),
        cloudpickle.loads(outline.pickled),
    )


def _writes(tensor: Tensor) -> int:
    return write_count(tensor._local if isinstance(tensor, DTensor) else tensor)


def _tensors(cache: Any) -> dict[Path, Tensor]:
    found: dict[Path, Tensor] = {}
    _mapped(found.setdefault, cache)
    return found


def _mapped(function: Callable[[Path, Any], Any], value: Any, path: Path = ()) -> Any:
    """A copy of a nest of objects, with `function` applied to each tensor or description of one."""
    if isinstance(value, Tensor | _Large):
        return function(path, value)
    if type(value) in (list, tuple):
        return type(value)(_mapped(function, item, (*path, place)) for place, item in enumerate(value))
    if isinstance(value, dict):
        twin = copy.copy(value)
        twin.update({key: _mapped(function, item, (*path, key)) for key, item in value.items() if key != _OWNERS})
        return twin
    if callable(value) or not hasattr(value, "__dict__") or path[-1:] == ("config",):
        return value
    twin = copy.copy(value)
    vars(twin).update(_mapped(function, vars(value), path))
    return twin
