"""Reductions over cut dims, with empty pieces, ties and values that are not finite."""

import math

import pytest
import torch

from tests.tensor.oracle import assert_matches, values
from tests.tensor.rules.cases import COLUMNS, PENDING, ROWS, table

TWO_ROWS = [((2, 5), ROWS)]

test_calls = table(
    {
        "whole dims": (lambda x: (x.sum(1), x.var(1), x.max(1), x.norm(dim=1), x.logsumexp(1)), TWO_ROWS, ""),
        "sum stays pending": (lambda x: x.sum(0), TWO_ROWS, ""),
        "mean of all": (torch.mean, TWO_ROWS, "all_reduce"),
        "var": (lambda x: x.var(0), TWO_ROWS, "all_reduce"),
        "norm": (torch.norm, TWO_ROWS, "all_reduce"),
        "argmax": (lambda x: x.argmax(0), TWO_ROWS, "all_reduce all_reduce"),
        "sum of a pending sum": (lambda x: x.sum_to_size(2, 1), [((2, 5), PENDING)], ""),
    }
)


@pytest.mark.parametrize(
    "name", ["max", "min", "amax", "argmax", "argmin", "nansum", "nanmean", "logsumexp", "softmax", "prod", "all"]
)
def test_ties_nan_and_infinities(name):
    x = values(4, 5).round()
    x[0, 1] = x[3, 1] = math.nan
    x[2, 2], x[1, 3], x[:, 4] = math.inf, -math.inf, -math.inf
    assert_matches(lambda x, y: (getattr(x, name)(0), getattr(y, name)(1)), [x, x], [ROWS, COLUMNS])
