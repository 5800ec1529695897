"""Counting which experts the tokens chose, in microbatches."""

import pytest
import torch

from tests.training import small
from tests.training.microbatching.oracle import MESHES, assert_steps_match


def counted(counts, scores):
    chosen = scores.argmax(1)
    return counts.scatter_add_(0, chosen, torch.ones_like(chosen, dtype=counts.dtype))


def balance(output, batch):
    counts = sum(counted(torch.zeros(6, dtype=torch.float64), output * sign) for sign in (1, -1, 2, -2, 3))
    return (counts * output.softmax(1).mean(0)).sum()


@pytest.mark.parametrize(("mesh", "options"), MESHES)
def test_counts_in_temporaries_take_one_more_pass_however_many(mesh, options):
    cost = assert_steps_match(small.seeded(small.mlp), [small.regression()], mesh, balance, **options)
    assert cost == (6, [])


def test_counts_that_are_kept_hold_no_placeholder():
    kept = []

    def loss_fn(output, batch):
        kept.append(counted(torch.zeros(6, dtype=torch.float64), output))
        return small.squared_error(output, batch)

    assert_steps_match(small.seeded(small.mlp), [small.regression()], "dp=1", loss_fn, microbatches=3)
    *_, on_mesh, plain = kept
    assert torch.equal(on_mesh, plain)
    assert all(torch.equal(each, plain) or not each.any() for each in kept)
