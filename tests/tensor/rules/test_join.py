"""Joining, padding and slicing leave elements where they are if they can."""

import pytest
import torch
from torch.nn import functional as F

import shardwise as sw
from tests.tensor.oracle import assert_matches, values
from tests.tensor.rules.cases import COLUMNS, PENDING, ROWS, table

X = ((4, 5), ROWS)

test_calls = table(
    {
        "cat of equal cuts": (lambda x, y: torch.cat([x, y]), [X, X], ""),
        "cat with a plain tensor": (lambda x, y: torch.cat([y, x, y]), [X, ((2, 5), None)], ""),
        "cat of unequal cuts": (lambda x, y: torch.cat([x, y]), [X, ((2, 5), ROWS)], "all_to_all"),
        "an empty cache": (lambda x: torch.cat([torch.empty(0), x], 1), [X], ""),
        "stacks": (lambda x: (torch.stack([x, x], 1), torch.hstack([x, x]), torch.dstack([x, x])), [X], ""),
        "pad of a cut dim": (lambda x: F.pad(x, (1, -2, 2, -1), value=3), [X], ""),
        "split": (lambda x: x.split([1, 3]), [X], ""),
    }
)


def test_a_write_through_einsum_reaches_its_operand():
    def written(x):
        x = x.clone()
        torch.einsum("ij->ji", x).mul_(2)
        return x

    assert_matches(written, [values(4, 5)], [PENDING], ops=[])


def test_as_strided_counts_from_the_first_element():
    with pytest.warns(sw.FallbackWarning):
        assert_matches(lambda x: x[1:].t().as_strided((2, 2), (1, 2)), [values(4, 5)], [COLUMNS])


@pytest.mark.parametrize("op", [lambda x: x[1:].as_strided((2,), (1,), 1), lambda x: x[:, :2].as_strided((3,), (1,))])
def test_as_strided_refuses_to_guess_the_storage(op):
    with pytest.raises(sw.RankError, match="has no one storage"):
        assert_matches(op, [values(4, 5)], [ROWS])


def overlapping(x):
    """As Longformer takes its chunks."""
    x = x.view(len(x), 2, 4, 3)
    return x.as_strided(size=[len(x), 3, 4, 3], stride=[x.stride(0), x.stride(1) // 2, *x.stride()[2:]])


def written_through_windows(x):
    x = x * 1
    x.as_strided((len(x), 3), (24, 6)).mul_(2)
    return x


@pytest.mark.parametrize("rows", [1, 5])
@pytest.mark.parametrize(
    "op",
    [
        overlapping,
        lambda x: overlapping(x.transpose(0, 1).contiguous().transpose(0, 1)),
        lambda x: overlapping(torch.cat([x, x], 2)[..., 3:]),
        written_through_windows,
    ],
)
def test_as_strided_keeps_a_dim_that_it_leaves_alone_sharded(op, rows):
    assert_matches(op, [values(rows, 8, 3)], [ROWS], ops=[])


def test_as_strided_gathers_only_the_dim_of_its_windows():
    assert_matches(overlapping, [values(5, 8, 3)], [[ROWS, COLUMNS]], mesh=(2, 2), ops=["all_gather"])


def test_an_added_product_takes_its_factors_by_name():
    def scores(bias, query, key):
        return bias.baddbmm(batch1=query, batch2=key, beta=0.5, alpha=2.0)

    assert_matches(scores, [values(5, 1, 4), values(5, 3, 2), values(5, 2, 4)], [ROWS] * 3, ops=[])
