import pytest
import torch
from torch import distributions, nn
from torch.nn import functional as F

import shardwise as sw
from shardwise.tensor import rng
from tests.tensor.oracle import grid, values

CUTS = [
    ((1,), [sw.Replicate()]),
    ((2,), [sw.Replicate()]),
    ((3,), [sw.Shard(0)]),
    ((3,), [sw.Shard(2, (0, 5, 1))]),
    ((2,), [sw.Shard(2, blocks=3)]),
    ((2, 2), [sw.Shard(1), sw.Shard(0)]),
    ((2, 2), [sw.Partial(), sw.Shard(1)]),
]
DRAWS = {
    "rand": lambda x: sw.rand(x.shape, device_mesh=x.device_mesh, placements=x.placements),
    "randn": lambda x: sw.randn(*x.shape, dtype=x.dtype, device_mesh=x.device_mesh, placements=x.placements),
    "randn_like": lambda x: torch.randn_like(x, dtype=torch.float32),
    "complex": lambda x: torch.randn_like(x, dtype=torch.complex64),
    "randint_like": lambda x: torch.randint_like(x, 3, 1000),
    "bernoulli": lambda x: torch.bernoulli(x * 0 + 0.5),
    "dropout": lambda x: F.dropout(x, 0.5),
    "dropout float32": lambda x: F.dropout(x.float(), 0.5),
    "dropout in place": lambda x: F.dropout(x.clone(), 0.5, inplace=True),
    "dropout1d": lambda x: F.dropout1d(x, 0.5),
    "alpha_dropout": lambda x: F.alpha_dropout(x, 0.5, training=True),
    "kaiming": lambda x: nn.init.kaiming_uniform_(x),
    "trunc_normal": lambda x: nn.init.trunc_normal_(x.float()),
    "own generator": lambda x: x.normal_(generator=torch.Generator().manual_seed(sw.rank())),
    "poisson": lambda x: torch.poisson(x.abs().redistribute(placements=[sw.Replicate()] * x.device_mesh.ndim)),
}


def drawn(draw, shape, placements, seed=0):
    def body(rank):
        x = sw.distribute_tensor(values(5, 4, 6), grid(*shape), placements)
        torch.manual_seed(seed + 100 * rank)
        return draw(x).full_tensor()

    return sw.simulate(body, ranks=torch.Size(shape).numel())


@pytest.mark.parametrize("name", DRAWS)
def test_one_seed_gives_one_whole_on_any_cut_although_the_ranks_are_seeded_differently(name):
    expected = drawn(DRAWS[name], *CUTS[0])[0]
    assert not torch.equal(expected[:2], expected[2:4])
    for cut in CUTS[1:]:
        for result in drawn(DRAWS[name], *cut):
            assert torch.equal(result, expected)


def test_seeds_and_calls_differ():
    first, second = (drawn(DRAWS["rand"], *CUTS[2], seed=seed)[0] for seed in (0, 1))
    assert (first != second).all()
    assert drawn(lambda x: torch.rand_like(x) != torch.rand_like(x), *CUTS[2])[0].all()


def sample(fill, dtype=torch.float32):
    torch.manual_seed(3)
    return fill(sw.empty(400, 500, dtype=dtype, device_mesh=grid(1), placements=[sw.Shard(0)])).full_tensor()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(
    ("fill", "law"),
    [
        (lambda x: x.uniform_(-1, 3), distributions.Uniform(-1.0, 3.0)),
        (lambda x: x.normal_(1, 2), distributions.Normal(1.0, 2.0)),
        (lambda x: x.log_normal_(0, 0.5), distributions.LogNormal(0.0, 0.5)),
        (lambda x: x.exponential_(2), distributions.Exponential(2.0)),
        (lambda x: x.cauchy_(1, 2), distributions.Cauchy(1.0, 2.0)),
    ],
)
def test_distributions(fill, law, dtype):
    quantiles = law.cdf(sample(fill, dtype).double())
    count = quantiles.numel()
    distance = (quantiles.flatten().sort().values - torch.arange(count) / count).abs().max()
    assert distance < 1.95 / count**0.5  # Kolmogorov-Smirnov, at 0.1%
    centred = (quantiles - 0.5) * 12**0.5
    for shift, dim in [(1, 0), (1, 1), (2, 1), (256, 1)]:
        assert (centred * centred.roll(shift, dim)).mean().abs() < 4 / count**0.5


def test_discrete_distributions():
    assert sample(lambda x: x.random_(2, 6)).long().flatten().bincount()[2:].sub(50_000).abs().max() < 800
    assert sample(lambda x: x.geometric_(0.25)).mean() == pytest.approx(4, abs=0.04)
    assert sample(lambda x: x.bernoulli_(0.3)).mean() == pytest.approx(0.3, abs=0.004)
    assert sample(lambda x: x.uniform_(), torch.bfloat16).max() < 1
    alpha = sample(lambda x: F.alpha_dropout(x.normal_(), 0.2, training=True))
    assert (alpha.mean().item(), alpha.std().item()) == pytest.approx((0, 1), abs=0.01)


@pytest.mark.parametrize("p", [0.0, 0.1, 0.5, 1.0])
def test_dropout_keeps_the_right_share_and_its_gradient_uses_the_same_mask(p):
    x = sw.ones(400, 500, requires_grad=True, device_mesh=grid(1), placements=[sw.Shard(0)])
    torch.manual_seed(0)
    y = F.dropout(x, p)
    y.sum().backward()
    result = y.full_tensor()
    assert (result == 0).double().mean().item() == pytest.approx(p, abs=0.004)
    assert result.max().item() == pytest.approx(1 / (1 - p) if p < 1 else 0)
    assert torch.equal(x.grad.full_tensor(), result)


def test_the_c_core_runs_and_gives_the_bits_of_the_pytorch_form(monkeypatch):
    shape = (3, 1 << 33)
    positions = [torch.tensor([0, 2]), torch.arange((1 << 32) - 50, (1 << 32) + 50)]  # across the carry

    def outcomes():
        mask = rng.keep_mask_at((1 << 62) - 5, shape, positions, 0.3, torch.float32, "cpu")
        return mask, sample(lambda x: x.normal_())

    assert rng._core is not None
    fast = outcomes()
    monkeypatch.setattr(rng, "_core", None)
    assert all(map(torch.equal, fast, outcomes()))


@pytest.mark.parametrize("arrange", [lambda x: x, lambda x: x.transpose(0, 1), lambda x: x.flatten(0, 1)])
def test_a_microbatch_draws_its_rows_of_the_whole_batch(arrange):
    def body(rank):
        def masked(rows):
            x = sw.ones(len(rows), 4, 6, device_mesh=sw.make_mesh(dp=2), placements=[sw.Shard(0)])
            with rng.scope(lambda: 7, rows, 5):
                arrange(x).copy_(F.dropout(arrange(x)))
            return x.full_tensor()

        whole = masked(range(5))
        for rows in ([0, 1, 3], [2, 4], [4]):
            assert torch.equal(masked(rows), whole[rows])

    sw.simulate(body, ranks=2)
