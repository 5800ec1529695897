"""The learning rate of each step, as transformers' schedules of the same names give it."""

import math
from enum import StrEnum


class Decay(StrEnum):
    CONSTANT = "constant"
    LINEAR = "linear"
    COSINE = "cosine"


def learning_rate(peak: float, decay: str, warmup: float, done: int, steps: int) -> float:
    """The rate after `done` of the run's `steps`. A `warmup` below 1 is a fraction of them."""
    rising = math.ceil(warmup * steps) if warmup < 1 else warmup
    if done < rising:
        return peak * done / rising
    progress = (done - rising) / (steps - rising)
    if decay == Decay.COSINE:
        return peak * (1 + math.cos(math.pi * progress)) / 2
    return peak * (1 - progress) if decay == Decay.LINEAR else peak
