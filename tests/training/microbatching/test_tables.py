"""However a model keeps its state, it advances once in a step, and all stages agree on it."""

import dataclasses
import random
from collections import OrderedDict, UserDict, deque

import pytest
import torch

from tests.training import small
from tests.training.microbatching.oracle import assert_steps_match

BATCHES = [small.tagging(seed=seed) for seed in range(3)]
MESHES = [("dp=1", {}), ("pp=2", {}), ("pp=3", {}), ("pp=2", {"schedule": "zbv"})]


@dataclasses.dataclass(slots=True)
class Count:
    calls: int = 0


def counted(state):
    state.calls += 1
    return state.calls


def served(queues):
    queues["served"].insert(0, queues["waiting"].pop())
    return len(queues["served"])


def renamed(state):
    number, _ = state.popitem()
    state[number + 1] = None
    return number


def used_longest_ago(state):
    key = next(iter(state))
    state[key] = state.pop(key)
    return state[key]


def extended(state):
    first = next(reversed(state), 0)
    state |= {-len(state) - 2: None, -len(state) - 1: None}
    return first


def appended(state):
    state[0].append(1)
    return len(state[0])


def incremented(state):
    state[None] += 1
    return state[None]


def toggled(state):
    return state.pop("scale") if "scale" in state else state.setdefault("scale", 2) + 1


KINDS = {
    "moved between lists": (lambda: {"waiting": list(range(20)), "served": []}, served),
    "another key": (lambda: {1: None}, renamed),
    "reordered dict": (lambda: dict(zip("abcde", range(5), strict=True)), used_longest_ago),
    "reordered OrderedDict": (lambda: OrderedDict(zip("abcde", range(5), strict=True)), used_longest_ago),
    "order of new keys": (dict, extended),
    "list in a tuple": (lambda: ([], "calls"), appended),
    "UserDict": (lambda: UserDict({None: 0}), incremented),
    "slots": (Count, counted),
    "object in a deque": (lambda: deque([Count()]), lambda state: counted(state[0])),
    "set and removed": (dict, toggled),
}


class Stateful(small.Layer):
    def forward(self, x):
        return super().forward(x * (1 + 0.1 * self.advance(self.state)))


def stateful(make, advance, shared):
    model, state = small.seeded(small.Tagger, 4, Stateful), make()
    for layer in model.layers:
        layer.state, layer.advance = state if shared else make(), advance
    return model


@pytest.mark.parametrize(("mesh", "options"), MESHES)
@pytest.mark.parametrize("shared", [False, True])
@pytest.mark.parametrize("kind", KINDS)
def test_state_of_any_shape(kind, shared, mesh, options):
    model = stateful(*KINDS[kind], shared)
    assert_steps_match(model, BATCHES, mesh, small.cross_entropy, microbatches=3, **options)


WRITTEN = {
    "tensor": (lambda: torch.zeros(()), lambda state: state.add_(1).clone()),
    "tensor's data": (lambda: torch.zeros(()), lambda state: state.data.add_(1).clone()),
    "tensor in a deque": (lambda: deque([torch.zeros(())]), lambda state: state[0].add_(1).clone()),
    "tensor in a tuple": (lambda: (torch.zeros(()),), lambda state: state[0].add_(1).clone()),
    "generator": (lambda: random.Random(0), random.Random.random),
}


@pytest.mark.parametrize("kind", WRITTEN)
def test_state_that_is_written_in_place(kind):
    assert_steps_match(stateful(*WRITTEN[kind], shared=False), BATCHES, "dp=1", small.cross_entropy, microbatches=3)


@pytest.mark.parametrize(("mesh", "microbatches", "shared"), [("dp=1", 1, True), ("dp=1", 3, True), ("pp=2", 3, False)])
@pytest.mark.parametrize("kind", KINDS | WRITTEN)
def test_a_recomputed_block_finds_its_state_as_it_was(kind, mesh, microbatches, shared):
    model = stateful(*(KINDS | WRITTEN)[kind], shared)
    assert_steps_match(model, BATCHES, mesh, small.cross_entropy, microbatches=microbatches, recompute=True)


def test_slots_that_a_loss_has_captured():
    count = Count()

    def loss_fn(out, batch):
        count.calls = count.calls % len(BATCHES) + 1  # the oracle's steps then begin as ours did
        return small.cross_entropy(out, batch) * count.calls

    assert_steps_match(small.seeded(small.Tagger), BATCHES, "dp=1", loss_fn, microbatches=2)


class Summing(small.Layer):
    def __init__(self):
        super().__init__()
        self.calls, self.penalties = 0, []

    def forward(self, x):
        self.calls += 1
        self.penalties.append(x.square().mean(-1, keepdim=True))
        return super().forward(x) / (self.calls + len(self.penalties))


class Tidy(small.Tagger):
    """Undoes after its blocks what it and they have set."""

    def __init__(self):
        super().__init__(4, Summing)
        self.depth = self.later = 0

    def forward(self, tokens):
        self.depth += 1
        output = super().forward(tokens) * self.depth
        self.depth -= 1
        self.later += 1
        for layer in self.layers:
            output = output + sum(layer.penalties)
            layer.penalties.clear()
            layer.calls = self.later - 1
        return output


@pytest.mark.parametrize(("mesh", "options"), MESHES)
def test_what_the_model_does_after_its_blocks_reaches_the_earlier_stages(mesh, options):
    assert_steps_match(small.seeded(Tidy), BATCHES, mesh, small.cross_entropy, microbatches=3, **options)
