"""Small inputs of the kinds that other libraries get wrong."""

import pytest
import torch
from torch.nn import functional as F

import shardwise as sw
from shardwise import Shard
from tests.tensor.oracle import assert_matches, grid, values


@pytest.mark.parametrize("ranks", [2, 4])
def test_mean_and_sum_of_unequal_pieces(ranks):
    def body(rank):
        rows = sw.distribute_tensor(torch.arange(12.0).view(3, 4), grid(ranks), [Shard(0)])
        line = sw.distribute_tensor(torch.arange(10), grid(ranks), [Shard(0)])
        mean, total = rows.mean(), line.sum() + 10
        return (mean.item(), total.item()) if rank == 0 else None  # one rank alone may read them

    assert sw.simulate(body, ranks=ranks)[0] == (5.5, 55)


def test_mse_loss_of_seven_rows():
    assert_matches(F.mse_loss, [values(7, 2), values(7, 2, seed=1)], [Shard(0), Shard(0)], ops=["all_reduce"])


def test_amax_with_an_empty_piece():
    assert_matches(lambda x: (x - 9).amax(0), [values(2, 4)], [Shard(0)])


def test_cross_entropy_when_one_rank_has_no_targets():
    targets = torch.tensor([-100, -100, 1, 0, 2, -100])
    assert_matches(lambda x: F.cross_entropy(x, targets), [values(6, 3)], [Shard(0)], ops=["all_reduce"])


def test_ordinary_code_on_unequal_pieces():
    assert_matches(lambda x: (values(5, 3, seed=1) + x, x.view(-1), x[1:]), [values(5, 3)], [Shard(0)], ops=[])
    assert_matches(lambda x: x[x > 0], [values(5, 3)], [Shard(0)], ops=["sizes"])


def test_flattening_two_cut_dims_sends_nothing():
    def program(x):
        return x.view(-1, 4).tanh().view(5, 7, 2, 2)

    assert_matches(program, [values(5, 7, 4)], [[Shard(0), Shard(1)]], mesh=(2, 2), ops=[])


def test_heads_and_fused_projections_stay_cut():
    def program(x):
        return [each.view(2, 3, 4).transpose(0, 1) for each in x.split(12, 1)]

    assert_matches(program, [values(2, 36)], [Shard(1, blocks=3, unit=4)], mesh=(2,), ops=[])
