"""A DTensor has no memory of its own, so no call may hand that to a plain tensor."""

import pytest
import torch
from torch import nn

import shardwise as sw
from tests.tensor.oracle import assert_matches, values


def moving_average(x):
    buffer = torch.ones(4, dtype=x.dtype)
    for _ in range(2):
        buffer.data = 0.9 * buffer + x.mean(0)
    assert type(buffer) is torch.Tensor
    return buffer * x


def new_parameter_values(x):
    parameter = nn.Parameter(torch.ones(1, dtype=x.dtype))
    parameter.data = x
    return parameter.detach() * x


@pytest.mark.parametrize(
    "op", [moving_average, new_parameter_values, lambda x: torch.ones(1, dtype=x.dtype).set_(x.detach()) * x]
)
def test_a_plain_tensor_takes_the_whole_value(op):
    assert_matches(op, [values(5, 4)], [sw.Shard(0)])


@pytest.mark.parametrize(
    "op",
    [
        lambda x: torch.ones(1).set_(x, 0, (4,), (1,)),
        lambda x: torch.utils.dlpack.to_dlpack(x),
        lambda x: torch.from_dlpack(x),
        lambda x: x.const_data_ptr(),
    ],
)
def test_its_memory_is_refused(op):
    with pytest.raises(sw.RankError, match=r"ShardwiseError.*to_local"):
        sw.simulate(lambda rank: op(sw.ones(4, device_mesh=sw.make_mesh(dp=2))), ranks=2)
