"""Random values in a step that depend neither on the stages nor on the microbatches.

A step has one seed. Each forward starts torch's generator from it, and each block that returns, or that a stage skips,
moves it on to the next seed. So all the state is in that generator, and activation checkpointing replays it unaided.
"""

import pickle
import random
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np
import torch

from shardwise import collectives
from shardwise.tensor.rng import draw_key
from shardwise.transport.group import Group

# Odd constants. The CPU generator reads only the low half of a seed, so both differ there too.
_BLOCK_STRIDE = 0x9E3779B97F4A7C15
_MICROBATCH_STRIDE = 0xD1B54A32D192ED03
_SEEDS = 1 << 48
_TAG = 0x5EED << 48  # tells a step's seeds from the user's, which a block called outside a step must leave alone


def generators_of(device: torch.device) -> list[torch.Generator]:
    """Those that a model on `device` may draw from."""
    if device.type != "cuda":
        return [torch.default_generator]
    torch.cuda.init()
    return [torch.default_generator, torch.cuda.default_generators[device.index or 0]]


def host_state() -> bytes:
    """Of Python's and NumPy's global generators."""
    return pickle.dumps((random.getstate(), np.random.get_state(legacy=False)))


def set_host_state(state: bytes, skip: int = 0) -> None:
    """With `skip`, the generators start another stream, which depends on `state` and on that number alone."""
    if skip:
        random.seed(seed := zlib.crc32(state, skip))
        np.random.seed(seed)
    elif state != host_state():
        python, numpy = pickle.loads(state)
        random.setstate(python)
        np.random.set_state(numpy)


@contextmanager
def drawing_alike(group: Group, device: torch.device) -> Iterator[None]:
    """Meanwhile, all members draw what the first does. One that was seeded otherwise then goes on where it was."""
    generators = generators_of(device)
    own = [generator.get_state() for generator in generators]
    shared = [collectives.broadcast(state, group=group) for state in own]
    for generator, state in zip(generators, shared, strict=True):
        generator.set_state(state)
    try:
        yield
    finally:
        for generator, mine, first in zip(generators, own, shared, strict=True):
            if not torch.equal(mine, first):
                generator.set_state(mine)


class Randomness:
    """One model's use of this rank's generators."""

    def __init__(self, device: torch.device) -> None:
        self._generators = generators_of(device)
        self._untouched: list[torch.Tensor] | None = None  # in a forward that has not drawn yet, the states
        self.drew = False  # whether this step used random values

    def begin_step(self) -> int:
        """This rank's proposal for the seed: the generator's next number, which stays in it."""
        self.drew = False
        state = torch.get_rng_state()
        seed = draw_key(torch.default_generator)
        torch.set_rng_state(state)
        return seed

    def end_step(self, anyone_drew: bool) -> None:
        """As on one device, only a step that used random values moves the generator on."""
        if anyone_drew:
            draw_key(torch.default_generator)

    @contextmanager
    def forward(self, seed: int, microbatch: int) -> Iterator[None]:
        states = self._states()
        self._start(seed + microbatch * _MICROBATCH_STRIDE, watch=True)
        try:
            yield
        finally:
            self._notice_draws()
            self._untouched = None
            for generator, state in zip(self._generators, states, strict=True):
                generator.set_state(state)

    def next_block(self, *_: object) -> None:
        """Also serves as a block's forward hook."""
        if torch.initial_seed() & -_SEEDS != _TAG:
            return
        self._notice_draws()
        self._start(torch.initial_seed() + _BLOCK_STRIDE, watch=self._untouched is not None)

    def _start(self, seed: int, watch: bool) -> None:
        for generator in self._generators:
            generator.manual_seed(_TAG | seed % _SEEDS)
        self._untouched = self._states() if watch and not self.drew else None

    def _notice_draws(self) -> None:
        if self._untouched is not None and not all(map(torch.equal, self._untouched, self._states())):
            self.drew = True

    def _states(self) -> list[torch.Tensor]:
        return [generator.get_state() for generator in self._generators]


def keys_for(microbatch: int, place: int = 0) -> Callable[[], int]:
    """Gives the keys of one forward's random ops on DTensors, and gives them again when it is recomputed.

    A microbatch that is seen alone has seeds of its own, or a plain `torch.randn` in the model would repeat itself.
    DTensors count in the whole batch's samples instead, so their keys must be those that the whole batch would get.
    Ranks with batches of their own each give their `place`, or they would all drop the same elements.
    """
    keys: dict[int, int] = {}
    streams: dict[int, torch.Generator] = {}

    def next_key() -> int:
        mark = draw_key(torch.default_generator)
        if mark not in keys:
            seed = (torch.initial_seed() + (place - microbatch) * _MICROBATCH_STRIDE) % _SEEDS
            if seed not in streams:
                streams[seed] = torch.Generator().manual_seed(seed)
            keys[mark] = draw_key(streams[seed])
        return keys[mark]

    return next_key
