import math
import random

import pytest
import torch

import shardwise as sw
from shardwise import Partial, Replicate, Shard
from tests.tensor.oracle import assert_matches, compare, grid, placed, random_placements, values


def to(*placements):
    return lambda x: x.redistribute(placements=placements) if isinstance(x, sw.DTensor) else x


@pytest.mark.parametrize("shape", [(3,), (2, 2), (2, 1, 2), (2, 2, 2)], ids=str)
def test_any_layout_to_any_other(shape):
    def body(rank):
        pick = random.Random(1)
        for _ in range(150 // math.prod(shape)):
            size = [pick.choice([1, 2, 5, 6, 12]) for _ in range(pick.randint(1, 3))]
            source, target = (random_placements(pick, size, shape) for _ in range(2))
            compare(to(*target), [values(*size)], grid(*shape), [source])
            assert to(*target)(placed(values(*size), grid(*shape), source)).placements == tuple(target)

    sw.simulate(body, ranks=math.prod(shape))


@pytest.mark.parametrize(
    ("source", "target", "ops"),
    [
        (Shard(0), Shard(1), ["all_to_all"]),
        (Shard(0), Shard(0, (1, 1, 5)), ["all_to_all"]),
        (Shard(0), Replicate(), ["all_gather"]),
        (Partial(), Shard(1), ["reduce_scatter"]),
        (Partial(), Replicate(), ["all_reduce"]),
        (Replicate(), Shard(0), []),
        (Replicate(), Partial(), []),
        (Shard(0), Partial(), []),
    ],
)
def test_each_change_is_one_fitting_call(source, target, ops):
    assert_matches(to(target), [values(7, 6)], [source], ops=ops)


def test_only_what_the_target_keeps_is_sent():
    (call,) = assert_matches(to(Replicate(), Shard(1)), [values(4, 6)], [[Shard(0), Replicate()]], mesh=(2, 2))
    assert (call.op, call.nbytes) == ("all_gather", 2 * 3 * 8)


def test_to_another_mesh():
    grids = [[0, 1], [3, 2], [1, 4, 2], [[0, 1], [2, 3]], [[4], [0]], [1, 0]]

    def body(rank):
        pick = random.Random(0)
        for _ in range(40):
            source, target = (sw.DeviceMesh("cpu", each) for each in pick.sample(grids, 2))
            before, after = (random_placements(pick, (6, 5), each.shape) for each in (source, target))
            x = sw.distribute_tensor(values(6, 5).requires_grad_(), source, before, src_data_rank=None)
            y = x.redistribute(target, after)
            (y * y).sum().backward()
            assert (y.device_mesh, y.shape) == (target, (6, 5))
            if target.get_coordinate() is not None:
                torch.testing.assert_close(y.full_tensor(), values(6, 5))
            if source.get_coordinate() is not None:
                torch.testing.assert_close(x.grad.full_tensor(), 2 * values(6, 5))

    sw.simulate(body, ranks=5)


def test_a_result_never_shares_memory_with_its_source():
    def body(rank):
        for source in (Replicate(), Partial()):
            x = placed(values(6), grid(2), [source]).detach()
            x.redistribute(placements=[Shard(0)]).zero_()
            x.full_tensor().zero_()
            torch.testing.assert_close(x.full_tensor(), values(6))

    sw.simulate(body, ranks=2)


def test_operands_on_different_meshes_are_refused():
    def body(rank):
        with pytest.raises(ValueError, match="redistribute"):
            sw.ones(2, device_mesh=grid(2)) + sw.ones(2, device_mesh=sw.DeviceMesh("cpu", [1, 0]))
        renamed = sw.ones(3, device_mesh=sw.make_mesh(dp=2), placements=[Shard(0)])
        assert (renamed + sw.ones(3, device_mesh=grid(2), placements=[Shard(0)])).tolist() == [2, 2, 2]

    sw.simulate(body, ranks=2)
