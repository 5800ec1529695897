import functools

import pytest
import torch
from torch import nn

import shardwise as sw
from tests import models
from tests.training import small


@functools.cache
def train_with_dropout(name, mesh, checkpointing=None, **options):
    def train(rank, model):
        torch.manual_seed(5 + rank)
        if checkpointing is not None:
            model.gradient_checkpointing_enable({"use_reentrant": checkpointing})
        return models.train_on_mesh(rank, model, models.batches(name, [(7, 8), (7, 8)]), mesh, options)

    return sw.simulate(train, (models.build(name, dropout=0.2),), ranks=models.ranks_of(mesh))[-1]


@pytest.mark.parametrize(
    ("name", "mesh", "options"),
    [
        ("gpt2", "pp=2", {}),
        ("gpt2", "dp=3", {"microbatches": 2}),
        ("gpt2", "dp=2", {"microbatches": 2, "checkpointing": True}),
        ("llama", "pp=2,dp=2", {"schedule": "zbv", "checkpointing": False}),
        ("llama", "tp=2,pp=2,sp=2", {}),
        ("t5", "pp=3", {}),
        ("bert", "pp=2", {}),
        ("vit", "pp=2", {}),
    ],
)
def test_dropout_does_not_depend_on_the_mesh(name, mesh, options):
    expected = train_with_dropout(name, "dp=1")
    torch.testing.assert_close(train_with_dropout(name, mesh, **options), expected, **models.TOLERANCE)


@pytest.mark.parametrize("mesh", ["dp=1", "dp=2,pp=2"])
@pytest.mark.filterwarnings("ignore:The samples of the batch are related", "ignore::shardwise.errors.FallbackWarning")
def test_a_draw_from_the_whole_batch_does_not_depend_on_the_microbatches(mesh):
    def loss_fn(out, batch):
        picks = torch.multinomial(out[:, 0].softmax(-1), 1)
        return nn.functional.dropout(out[:, 1].gather(1, picks)).square().mean()

    def step(rank, model, mesh, microbatches):
        torch.manual_seed(5)
        model = sw.parallelize(model, sw.make_mesh(mesh), microbatches=microbatches)
        return model.forward_backward(small.tagging(), loss_fn=loss_fn), small.gradients(model)

    model = small.seeded(small.Tagger)
    (expected,) = sw.simulate(step, (model, "dp=1", 1), ranks=1)
    small.assert_same_step(sw.simulate(step, (model, mesh, 3), ranks=models.ranks_of(mesh)), expected)


def test_checkpointing_replays_dropout_in_the_ordinary_loop():
    def train(rank, model):
        torch.manual_seed(5)
        model.gradient_checkpointing_enable()
        data = models.batches("gpt2", [(7, 8), (7, 8)])
        return models.train_plain(sw.parallelize(model, sw.make_mesh(dp=2)), data)["norms"]

    norms = sw.simulate(train, (models.build("gpt2", dropout=0.2),), ranks=2)[0]
    assert norms == pytest.approx(train_with_dropout("gpt2", "dp=1")["norms"], rel=1e-5)


@pytest.mark.parametrize("mesh", ["dp=2", "pp=2"])
def test_only_a_step_that_draws_moves_the_generator_and_a_seed_repeats_it(mesh):
    def steps(rank):
        model = nn.Sequential(nn.Linear(6, 6), nn.Dropout(), nn.Linear(6, 6)).double()
        model = sw.parallelize(model, sw.make_mesh(mesh))

        def step():
            return model.forward_backward(small.regression(), loss_fn=small.squared_error).item()

        torch.manual_seed(1)
        first, second = step(), step()
        torch.manual_seed(1)
        assert first != second and step() == first
        state = torch.get_rng_state()
        model.eval()
        step()
        assert torch.equal(torch.get_rng_state(), state)
        return state

    assert torch.equal(*sw.simulate(steps, ranks=2))


def test_plain_random_values_agree_between_ranks_and_never_repeat():
    class Noisy(small.Layer):
        def forward(self, x):
            noise = torch.rand(())
            if isinstance(x, sw.DTensor):
                drawn.setdefault(sw.rank(), []).append(noise.item())
            return super().forward(x) + noise

    def steps(rank, model):
        torch.manual_seed(rank)
        model = sw.parallelize(model, sw.make_mesh(pp=2, dp=2), microbatches=3)
        for _ in range(2):
            model.forward_backward(small.tagging(), loss_fn=small.cross_entropy)

    drawn = {}
    sw.simulate(steps, (small.seeded(small.Tagger, 4, Noisy),), ranks=4)
    assert drawn[0] == drawn[1] and drawn[2] == drawn[3]
    assert len({*drawn[0], *drawn[2]}) == 4 * 2  # as on one device, each block draws once in a step
