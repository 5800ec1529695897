"""Random losses on random stateful blocks."""

import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.training import small
from tests.training.microbatching import test_module_state as blocks
from tests.training.microbatching.oracle import assert_steps_match

# Each stage of a loss takes what the one before gave: values for each token, for each sample, and at last one number.
TOKENS = [
    lambda out, b: F.cross_entropy(out.transpose(1, 2), b["labels"], reduction="none"),
    lambda out, b: out.logsumexp(-1).square(),
    lambda out, b: out[..., 0] * (b["labels"] >= 0),
    lambda out, b: out.sigmoid().mean(-1) / (b["labels"] >= 0).sum(),
    lambda out, b: (out[..., 1] - out[..., 1].mean(0)).tanh(),
]
SAMPLES = [
    lambda x, b: x.sum(1),
    lambda x, b: x.sum(1) / (b["labels"] >= 0).sum(1),
    lambda x, b: x.mean(1) * (b["rewards"] - b["rewards"].mean()),
    lambda x, b: x[b["labels"] >= 0],
    lambda x, b: x.mean(1)[::2],
    lambda x, b: x.mean(1) - x.mean(1).flip(0) / 2,
    lambda x, b: torch.sub(*x.mean(1)[: len(x) // 2 * 2].chunk(2)),
    lambda x, b: (x @ x.t()).flatten() / 50,
    lambda x, b: x.mean(1) / (1 + x.abs().mean().detach()),
    lambda x, b: x.mean(0),
]
NUMBERS = [
    lambda x: x.mean(),
    lambda x: x.sum() / 128,
    lambda x: x.mean() * len(x),
    lambda x: x.relu().sum() / ((x > 0).sum() + 1),
    lambda x: x.logsumexp(0),
    lambda x: x.max(),
    lambda x: F.smooth_l1_loss(x, torch.ones_like(x)),
]
CURVES = [*[lambda x: x] * 4, lambda x: 2 - x / 3, torch.tanh, lambda x: x.clamp(min=0.5), lambda x: x * x.item()]
JOINS = [torch.add, torch.sub, lambda a, b: torch.stack([a, b]).mean(), torch.mul, torch.maximum]
LAYERS = [*[small.Layer] * 8, *blocks.SEPARABLE, blocks.UsedAtOnce, blocks.Normed]
MESHES = ["dp=1", "dp=3", "fsdp=2", "sp=2", "pp=2", "pp=3", "pp=2,dp=2", "pp=2,fsdp=2"]


def random_loss(choose):
    terms = [[choose(stage) for stage in (TOKENS, SAMPLES, NUMBERS, CURVES)] for _ in range(choose([1, 1, 2, 3]))]
    join = choose(JOINS)

    def loss_fn(out, batch):
        values = [curve(number(samples(tokens(out, batch), batch))) for tokens, samples, number, curve in terms]
        return values[0] if len(values) == 1 else join(values[0], sum(values[1:])).tanh() + values[0] / 100

    return loss_fn


@pytest.mark.parametrize("seed", [*range(10), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(10, 120))])
def test_any_loss_on_any_blocks_is_one_devices(seed):
    choose = random.Random(seed).choice
    model = small.seeded(small.Tagger, 0)
    model.layers = nn.ModuleList(choose(LAYERS)() for _ in range(6)).double()
    samples, mesh = choose([2, 5, 8]), choose(MESHES)
    batches = [
        small.tagging(samples, seed=seed + step) | {"rewards": torch.randn(samples, dtype=torch.float64)}
        for step in range(2)
    ]
    options = {"microbatches": choose([2, 3, 8]), "schedule": choose(["1f1b", "gpipe", "zbv", "interleaved-1f1b"])}
    tolerance = {"rtol": 1e-8, "atol": 1e-10}
    assert_steps_match(model, batches, mesh, random_loss(choose), tolerance, seq_dims={"tokens": 1}, **options)
