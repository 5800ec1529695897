"""The process-wide state that each rank has to itself: random generators, PyTorch's settings, warning filters."""

import random
import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from shardwise._torch import settings

# What warnings.catch_warnings replaces beside the filters.
_WARNING_HOOKS = ("showwarning", "_showwarnmsg_impl")


@dataclass(frozen=True)
class Numerics:
    """What decides the values that a rank makes up. It can be sent to another process."""

    torch_random: torch.Tensor
    python_random: tuple[Any, ...]
    numpy_random: Any
    default_dtype: torch.dtype

    @classmethod
    def capture(cls) -> "Numerics":
        return cls(torch.get_rng_state(), random.getstate(), np.random.get_state(False), torch.get_default_dtype())

    def restore(self, present: "Numerics | None" = None) -> None:
        torch.set_rng_state(self.torch_random)
        random.setstate(self.python_random)
        if present is None or not same_state(present.numpy_random, self.numpy_random):
            np.random.set_state(self.numpy_random)
        torch.set_default_dtype(self.default_dtype)


def same_state(first: Any, second: Any) -> bool:
    """Compares two states of a generator."""
    if isinstance(first, dict):
        return same_state(tuple(first.values()), tuple(second.values()))
    if isinstance(first, tuple):
        return all(map(same_state, first, second))
    if isinstance(first, torch.Tensor | np.ndarray):
        return np.asarray(first).tobytes() == np.asarray(second).tobytes()
    return bool(first == second)


class RankState:
    """A snapshot of everything that `simulate` swaps when one rank hands over to the next."""

    def __init__(self, *, copy_filters: bool = False) -> None:
        self._numerics = Numerics.capture()
        self._settings = settings.read(settings.PROCESS_WIDE)
        self._cuda_random = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else []
        self._filters = list(warnings.filters) if copy_filters else warnings.filters
        self._warning_hooks = {name: getattr(warnings, name) for name in _WARNING_HOOKS}

    def restore(self, present: "RankState | None" = None) -> None:
        """It is quicker with a snapshot of how things stand."""
        self._numerics.restore(None if present is None else present._numerics)
        if present is None or present._settings != self._settings:
            settings.write(settings.PROCESS_WIDE, self._settings)
        torch.cuda.set_rng_state_all(self._cuda_random)
        filters_differ = warnings.filters != self._filters
        warnings.filters = self._filters
        vars(warnings).update(self._warning_hooks)
        if filters_differ:
            with warnings.catch_warnings():  # makes Python forget which warnings the other filters have shown
                pass
