import random
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import shardwise as sw
from tests.training import small
from tests.training.microbatching.oracle import MESHES, assert_steps_match


class Averaged(small.Layer):
    def __init__(self):
        super().__init__()
        self.register_buffer("average", torch.zeros(6))

    def forward(self, x):
        shifted = x - self.average
        self.average.mul_(0.9).add_(x.detach().mean((0, 1)), alpha=0.1)
        return super().forward(shifted)


class Rebound(Averaged):
    def forward(self, x):
        shifted = x - self.average
        self.average = 0.9 * self.average + 0.1 * x.detach().mean((0, 1))
        return small.Layer.forward(self, shifted)


class UsedAtOnce(Averaged):
    def forward(self, x):
        self.average.data.lerp_(x.detach().mean((0, 1)), 0.1)
        return small.Layer.forward(self, x - self.average)


class Counting(small.Layer):
    def __init__(self):
        super().__init__()
        self.calls, self.history = 0, []

    def forward(self, x):
        self.calls += 1
        self.history.append(0.5)
        return super().forward(x) / (self.calls + sum(self.history))


class Paired(small.Layer):
    def __init__(self):
        super().__init__()
        self.pair = torch.ones((), dtype=torch.float64), "gain"

    def forward(self, x):
        self.pair[0].mul_(0.9)
        return super().forward(x) * self.pair[0].clone()


class Remembering(small.Layer):
    """Carries each sample's state to the next step."""

    def forward(self, x):
        x = super().forward(x + getattr(self, "memory", 0))
        self.memory = x.detach()
        return x


class Spectral(small.Layer):
    def __init__(self, apply=nn.utils.parametrizations.spectral_norm):
        super().__init__()
        apply(self.linear)


class Drawing(small.Layer):
    def __init__(self):
        super().__init__()
        self.generator = np.random.default_rng(0)

    def forward(self, x):
        return super().forward(x) * (random.random() + np.random.rand() + self.generator.random())


class Normed(small.Layer):
    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(5)

    def forward(self, x):
        return super().forward(self.norm(x))


class Decaying(small.Layer):
    def forward(self, x):
        self.linear.weight.data.mul_(0.9)
        return super().forward(x)


class Nested(small.Layer):
    def __init__(self):
        super().__init__()
        self.helper = SimpleNamespace(calls=0, tables={"inner": {"calls": 0}}, array=np.zeros(1))

    def forward(self, x):
        helper = self.helper
        helper.calls += 1
        helper.tables["inner"]["calls"] += 1
        helper.array += 1
        return super().forward(x) / float(helper.calls + helper.tables["inner"]["calls"] + helper.array[0])


class Checkpointed(small.Layer):
    """Its recomputation reads what its forward has set, and writes to a buffer once more."""

    def __init__(self):
        super().__init__()
        self.register_buffer("runs", torch.zeros(()))
        self.gain = 1.0

    def inner(self, x):
        self.runs += 1
        return super().forward(x * torch.tensor(self.gain))

    def forward(self, x):
        self.gain *= 0.5
        return checkpoint(self.inner, x, use_reentrant=False)


SEPARABLE = [Averaged, Rebound, Counting, Remembering, Spectral, Drawing, Nested, Checkpointed]
BATCHES = [small.tagging(seed=seed) for seed in range(3)]


@pytest.mark.parametrize(("mesh", "options"), MESHES)
@pytest.mark.parametrize("layer", SEPARABLE)
def test_state_advances_once_in_a_step(layer, mesh, options):
    model = small.seeded(small.Tagger, 2, layer)
    assert assert_steps_match(model, BATCHES, mesh, small.cross_entropy, **options) == (3, [])


@pytest.mark.parametrize(("mesh", "schedule"), [("pp=3", "1f1b"), ("pp=2", "zbv")])
def test_stages_draw_from_one_generator_in_turn(mesh, schedule):
    model = small.seeded(small.Tagger, 4, Drawing)
    for layer in model.layers:
        layer.generator = model.layers[0].generator
    assert_steps_match(model, BATCHES, mesh, small.cross_entropy, microbatches=3, schedule=schedule)


@pytest.mark.parametrize("layer", [Drawing, Paired])
def test_a_ranks_later_stage_leaves_the_state_of_its_earlier_one(layer):
    model = small.seeded(small.Tagger, 4, layer)
    assert_steps_match(model, BATCHES, "pp=2", small.cross_entropy, microbatches=3, schedule="zbv")


@pytest.mark.parametrize(("mesh", "options"), [*MESHES, ("fsdp=2", {"microbatches": 2, "recompute": True})])
@pytest.mark.parametrize("layer", [UsedAtOnce, Normed])
def test_statistics_that_are_used_at_once_are_the_whole_batchs(layer, mesh, options):
    assert_steps_match(small.seeded(small.Tagger, 2, layer), BATCHES, mesh, small.cross_entropy, **options)


@pytest.mark.parametrize(("mesh", "options"), MESHES)
def test_a_write_to_a_weight_happens_once(mesh, options):
    cost = assert_steps_match(small.seeded(small.Tagger, 2, Decaying), BATCHES, mesh, small.cross_entropy, **options)
    assert "a write to a weight" in cost.warnings[0]


@pytest.mark.parametrize("microbatches", [1, 2])
def test_a_recomputed_block_finds_its_attributes_as_they_were(microbatches):
    model = small.seeded(small.Tagger, 2, Counting)
    assert_steps_match(model, BATCHES, "dp=1", small.cross_entropy, microbatches=microbatches, recompute=True)


def test_an_object_that_blocks_share_reaches_all_stages():
    class Sharing(small.Layer):
        def forward(self, x):
            self.shared.calls += 1
            return super().forward(x) / self.shared.calls

    model = small.seeded(small.Tagger, 2, Sharing)
    model.layers[0].shared = model.layers[1].shared = SimpleNamespace(calls=0)
    assert_steps_match(model, BATCHES, "pp=2", small.cross_entropy)


def test_what_the_last_stage_sets_reaches_the_first():
    class Warming(small.Tagger):
        steps = 0

        def trunk(self, x):
            x = super().trunk(x * (1 + self.steps))
            self.steps += 1
            return x

    assert_steps_match(small.seeded(Warming), BATCHES, "pp=3", small.cross_entropy)


class Dropping(small.Tagger):
    def trunk(self, x):
        for layer in self.layers:
            x = layer(x) if random.random() < 0.6 else x * np.random.rand()
        return x


@pytest.mark.parametrize("mesh", ["dp=2", "fsdp=2", "pp=2"])
def test_pythons_and_numpys_generators_are_the_first_ranks(mesh):
    def seed(number):
        random.seed(number)
        np.random.seed(number)

    def steps(rank, model):
        model = sw.parallelize(model, sw.make_mesh(mesh))
        seed(rank)
        loss = sum(model.forward_backward(batch, loss_fn=small.cross_entropy) for batch in BATCHES)
        return (loss, small.gradients(model)), random.random()

    model = small.seeded(Dropping, 6)
    results, draws = zip(*sw.simulate(steps, (model,), ranks=2), strict=True)
    seed(0)
    loss = sum(small.cross_entropy(model(batch["tokens"]), batch) for batch in BATCHES)
    loss.backward()
    small.assert_same_step(results, (loss.detach(), small.gradients(model)))
    assert draws == (random.random(), random.Random(1).random())


def test_a_block_that_is_called_outside_a_step_leaves_the_generator_alone():
    def call(rank, model):
        sw.parallelize(model, sw.make_mesh(dp=1))
        before = torch.get_rng_state()
        model.trunk(torch.ones(2, 6, dtype=torch.float64))
        return torch.equal(before, torch.get_rng_state())

    assert sw.simulate(call, (small.seeded(small.Tagger),), ranks=1) == [True]


@pytest.mark.parametrize(("mesh", "options"), MESHES)
def test_a_tensor_in_a_tuple_advances_once(mesh, options):
    assert_steps_match(small.seeded(small.Tagger, 2, Paired), BATCHES, mesh, small.cross_entropy, **options)
