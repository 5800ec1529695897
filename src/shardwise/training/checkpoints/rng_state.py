"""The state of a rank's random generators: PyTorch's, Python's and NumPy's."""

import hashlib
import random
import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor


def rng_states() -> dict[str, Any]:
    version, words, gaussian = random.getstate()
    states: dict[str, Any] = {
        "torch": torch.get_rng_state(),
        "python": [version, torch.tensor(words, dtype=torch.uint32, device="cpu"), gaussian],
    }
    if _numpy_has_its_default():
        _, key, *rest = np.random.get_state()
        states["numpy"] = [torch.from_numpy(key), *rest]
    if torch.cuda.is_initialized():
        states["cuda"] = torch.cuda.get_rng_state()
    return states


def fingerprint(state: Tensor) -> str:
    """Ranks are often seeded alike. A state is stored under its fingerprint, so equal ones are written once."""
    return f"random/{hashlib.sha256(state.numpy().tobytes()).hexdigest()[:16]}"


def set_rng_states(states: Mapping[str, Any]) -> None:
    version, words, gaussian = states["python"]
    random.setstate((version, tuple(words.tolist()), gaussian))
    if "numpy" in states and _numpy_has_its_default():
        key, position, has_gaussian, gaussian = states["numpy"]
        np.random.set_state(("MT19937", np.array(key.tolist(), dtype=np.uint32), position, has_gaussian, gaussian))
    try:
        torch.set_rng_state(states["torch"])
        if "cuda" in states and torch.cuda.is_initialized():
            torch.cuda.set_rng_state(states["cuda"])
    except RuntimeError as error:  # its layout is PyTorch's own, and is no reason to lose the weights
        warnings.warn(f"This PyTorch cannot take the saved random state, so dropout will differ: {error}", stacklevel=5)


def _numpy_has_its_default() -> bool:
    return np.random.get_state(legacy=False)["bit_generator"] == "MT19937"
