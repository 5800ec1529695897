import pytest
import torch
from torch.nn import functional as F

from shardwise import Partial, Replicate, Shard
from tests.tensor.oracle import assert_matches, values

X, Y = values(5, 4), values(5, 4, seed=1)


@pytest.mark.parametrize(
    "program",
    [lambda x, y: x + y, lambda x, y: x.sub(y, alpha=2) / 4, lambda x, y: -(3 * x), lambda x, y: (x * 1).add_(y).t()],
)
def test_a_pending_sum_passes_through_linear_ops(program):
    assert_matches(program, [X, Y], [Partial(), Partial()], ops=[])


@pytest.mark.parametrize(
    "program",
    [
        lambda x: x + 1,
        lambda x: 1 - x,
        lambda x: x * x,
        lambda x: 2 / x,
        lambda x: x.detach() / 0,
        lambda x: x.detach() * float("inf"),
        lambda x: x.div(2, rounding_mode="floor"),
        lambda x: x.long(),
        lambda x: (x * 1).add_(1),
        lambda x: F.relu(x * 1, inplace=True),
    ],
)
def test_and_through_no_others(program):
    assert_matches(program, [X], [Partial()], ops=["all_reduce"])


def test_the_smaller_operand_moves():
    (call,) = assert_matches(lambda x, row: row * x, [X, values(4)], [Shard(0), Shard(0)])
    assert (call.op, call.nbytes) == ("all_gather", 2 * 8)


@pytest.mark.parametrize("other", [Shard(0), Shard(1), Replicate(), Partial(), None], ids=str)
def test_foreach(other):
    def program(x, y):
        results = torch._foreach_addcmul([x, x * 2], [y, y], [x, y], 0.5)
        torch._foreach_add_(results, [y, y[0]], alpha=2)
        torch._foreach_mul_(results, y.sum().detach())
        return results, torch._foreach_norm([x, y]), torch.frexp(x.detach())

    assert_matches(program, [X, Y], [Shard(0), other])
