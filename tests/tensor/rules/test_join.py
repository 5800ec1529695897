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
