"""However a model keeps its state, it advances once in a step, and all stages agree on it."""

import dataclasses
import gc
import random
import weakref
from collections import OrderedDict, UserDict, deque
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import shardwise as sw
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


def grown(state):
    state.data = torch.zeros(len(state) + 1)
    return len(state)


WRITTEN = {
    "tensor": (lambda: torch.zeros(()), lambda state: state.add_(1).clone()),
    "tensor's data": (lambda: torch.zeros(()), lambda state: state.data.add_(1).clone()),
    "tensor in a deque": (lambda: deque([torch.zeros(())]), lambda state: state[0].add_(1).clone()),
    "tensor in a tuple": (lambda: (torch.zeros(()),), lambda state: state[0].add_(1).clone()),
    "growing tensor": (lambda: torch.zeros(1), grown),
    "array": (lambda: np.zeros(()), lambda state: float(np.add(state, 1, out=state))),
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


class Observed(small.Layer):
    def __init__(self):
        super().__init__()
        self.memory, self.factor = None, 1
        self.register_buffer("bias", torch.zeros(6))

    def forward(self, x):
        x = super().forward(x * self.factor + self.bias)
        self.load = x.detach().mean((0, 1))
        x = x if self.memory is None else x + self.memory
        self.memory = x.detach()
        return x


def forget(layer, step):
    layer.memory = layer.memory if step % 2 else None


def balance(layer, step):
    layer.bias.sub_(layer.load / 2)


def hook(layer):
    handle = layer.linear.register_forward_hook(lambda module, args, output: output / 2)
    return lambda layer, step: handle.remove()


def lend(layer):
    del layer.factor
    layer.factor = 2
    return lambda layer, step: setattr(layer, "factor", 1)


class Managing(small.Tagger):
    """Calls `before` for each block, and after all blocks what that gave."""

    def __init__(self, before):
        super().__init__(4, Observed)
        self.before, self.steps = before, 0

    def forward(self, tokens):
        afterwards = [self.before(layer) for layer in self.layers]
        output = super().forward(tokens)
        self.steps += 1
        for layer, after in zip(self.layers, afterwards, strict=True):
            after(layer, self.steps)
        return output


@pytest.mark.parametrize(("mesh", "options"), MESHES)
@pytest.mark.parametrize("before", [lambda layer: forget, lambda layer: balance, hook, lend])
def test_a_model_that_manages_its_blocks(before, mesh, options):
    assert_steps_match(small.seeded(Managing, before), BATCHES, mesh, small.cross_entropy, microbatches=3, **options)


def test_a_recomputed_block_has_the_hooks_that_it_had():
    assert_steps_match(small.seeded(Managing, hook), BATCHES, "dp=2", small.cross_entropy, recompute=True)


def test_a_table_that_blocks_share_is_sent_once():
    class Storing(small.Layer):
        def forward(self, x):
            self.store[self.place] = torch.zeros(1 << 14)
            return super().forward(x)

    def sent(rank, model):
        model = sw.parallelize(model, sw.make_mesh(pp=2), microbatches=1)
        with sw.record() as log:
            model.forward_backward(BATCHES[0], loss_fn=small.cross_entropy)
        return sum(event.nbytes for event in log)

    model, store = small.seeded(small.Tagger, 12, Storing), {}
    for place, layer in enumerate(model.layers):
        layer.place, layer.store = place, store
    assert max(sw.simulate(sent, (model,), ranks=2)) < 2 * 12 * (8 << 14)


class Penalizing(small.Layer):
    def forward(self, x):
        self.shared.penalty += x.square().mean()
        self.statistics = x.abs().mean(), self.shared.penalty.clone()
        return super().forward(x) / (1 + self.shared.penalty.detach())


class Penalized(small.Tagger):
    def __init__(self):
        super().__init__(3, Penalizing)
        self.shared = SimpleNamespace()
        for layer in self.layers:
            layer.shared = self.shared

    def forward(self, tokens):
        self.shared.penalty = self.embedding(tokens).square().mean()
        return super().forward(tokens) + self.shared.penalty


def test_a_recomputed_block_adds_to_a_tensor_in_the_graph_once():
    assert_steps_match(small.seeded(Penalized), BATCHES, "dp=2", small.cross_entropy, recompute=True)


def test_a_recomputed_block_keeps_no_earlier_step_alive():
    def survivors(rank, model):
        model, inputs = sw.parallelize(model, sw.make_mesh(dp=1), recompute=True), []
        model.layers[1].register_forward_pre_hook(lambda _, args: inputs.append(weakref.ref(args[0])))
        for batch in BATCHES * 2:
            model.forward_backward(batch, loss_fn=small.cross_entropy)
        gc.collect()
        return [each() is not None for each in inputs[:-1]]

    assert sw.simulate(survivors, (small.seeded(Penalized),), ranks=1) == [[False] * 5]
