"""Tables of cases: an op, its operands and their cuts, and exactly the calls that it may make."""

import pytest
import torch

import shardwise as sw
from tests.tensor.oracle import assert_matches, values

ROWS, COLUMNS, LAST, WHOLE, PENDING = sw.Shard(0), sw.Shard(1), sw.Shard(-1), sw.Replicate(), sw.Partial()


def ids(limit, *shape):
    return torch.randint(limit, shape, generator=torch.Generator().manual_seed(limit + sum(shape)))


def table(cases):
    """A test of `{name: (function, [(operand, placement), ...], "calls")}` on 3 ranks.

    An operand that is a tuple stands for distinct values of that shape, and a placement of None for a plain tensor.
    """

    @pytest.mark.parametrize("name", cases)
    def test(name):
        function, operands, calls = cases[name]
        inputs = [values(*each, seed=seed) if type(each) is tuple else each for seed, (each, _) in enumerate(operands)]
        assert_matches(function, inputs, [placement for _, placement in operands], ops=calls.split())

    return test
