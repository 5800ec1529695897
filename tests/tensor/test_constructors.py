import pytest
import torch

import shardwise as sw
from shardwise import Partial, Replicate, Shard
from tests.tensor.oracle import grid, values


def default_pieces(rank):
    line, square = grid(4), grid(2, 2)
    assert sw.zeros(5, device_mesh=line, placements=[Shard(0)]).to_local().shape == ([2, 2, 1, 0][rank],)
    assert sw.ones([31, 2], device_mesh=line, placements=[Shard(-2)]).to_local().shape == ([8, 8, 8, 7][rank], 2)
    both = sw.empty(31, 3, device_mesh=square, placements=[Shard(0), Shard(1)])
    assert both.to_local().shape == [(16, 2), (16, 1), (15, 2), (15, 1)][rank]
    twice = sw.distribute_tensor(torch.arange(5), square, [Shard(0), Shard(0)])
    assert twice.to_local().tolist() == [[0, 1], [2], [3], [4]][rank]
    fused = sw.distribute_tensor(torch.arange(12), square, [Replicate(), Shard(0, blocks=2, unit=2)])
    assert fused.to_local().tolist() == [[0, 1, 2, 3, 6, 7, 8, 9], [4, 5, 10, 11]][rank % 2]
    assert fused.placements == (Replicate(), Shard(0, blocks=2, unit=2)) != (Replicate(), Shard(0, blocks=2))


def constructors(rank):
    for placements in ([Shard(0)], [Shard(1, (0, 2, 0, 1))], [Replicate()], [Partial()], None):
        where = {"device_mesh": grid(4), "placements": placements}
        made = [sw.zeros(5, 3, **where), sw.ones((5, 3), dtype=torch.int8, **where), sw.full([5, 3], 42, **where)]
        plain = [torch.zeros(5, 3), torch.ones(5, 3, dtype=torch.int8), torch.full([5, 3], 42)]
        torch.testing.assert_close([each.full_tensor() for each in made], plain, rtol=0, atol=0)
        assert made[0].placements == tuple(placements or [Replicate()])
        assert sw.randn(5, 3, requires_grad=True, **where).is_leaf
    scalar = sw.full([], 2.5, device_mesh=grid(4))
    assert (scalar.shape, scalar.item(), sw.zeros([], device_mesh=grid(4)).shape) == ((), 2.5, ())
    assert sw.zeros(0, 3, device_mesh=grid(4), placements=[Shard(0)]).full_tensor().shape == (0, 3)


def sub_meshes(rank):
    for ranks, placements, pieces in [
        ([0, 3], [Shard(0)], {0: (16, 3), 3: (16, 3)}),
        ([3, 1, 0], [Shard(0)], {3: (11, 3), 1: (11, 3), 0: (10, 3)}),
        ([[0], [3]], [Shard(0), Shard(1)], {0: (16, 3), 3: (16, 3)}),
    ]:
        mesh = sw.DeviceMesh("cpu", ranks)
        x = sw.ones(32, 3, requires_grad=True, device_mesh=mesh, placements=placements)
        assert (x.size(), x.to_local().shape, x.device.type) == ((32, 3), pieces.get(rank, (0,)), "cpu")
        weight = sw.distribute_tensor(torch.full((3, 2), 2.0), mesh)
        y = torch.nn.functional.dropout(x, 0.0).double().float().view(-1, 3)[1:] @ weight + torch.ones(2)
        assert (y.shape, y.dtype, (y > 0).dtype) == ((31, 2), torch.float32, torch.bool)
        assert sw.DTensor.from_local(y.to_local(), mesh, y.placements).shape == (31, 2)
        loss = y.sum()
        loss.backward()
        assert (x.grad.shape, sw.rand(4, device_mesh=mesh).shape) == ((32, 3), (4,))
        if rank in pieces:
            assert (loss.item(), x.grad.sum().item()) == (31 * 2 * 7, 31 * 3 * 4)
        else:
            with pytest.raises(sw.ShardwiseError, match="not in the mesh"):
                loss.item()


def from_local_learns_lengths(rank):
    for lengths in ([3, 3, 3, 1], [0, 5, 0, 2]):
        x = sw.DTensor.from_local(torch.full((lengths[rank], 2), rank), grid(4), [Shard(0)])
        assert x.shape == (sum(lengths), 2)
        assert x.full_tensor()[:, 0].tolist() == [each for each in range(4) for _ in range(lengths[each])]
    with pytest.raises(ValueError, match=r"rank 3: \[2, 4\]"):
        sw.DTensor.from_local(torch.ones(2, rank + 1), grid(4), [Shard(0)])


def the_source_rank_wins(rank):
    own = torch.arange(6.0) + 10 * rank
    for placements in ([Shard(0), Replicate()], [Replicate(), Replicate()], [Partial(), Shard(0)]):
        for source in (0, 2):
            x = sw.distribute_tensor(own, grid(2, 2), placements, src_data_rank=source)
            assert torch.equal(x.full_tensor(), torch.arange(6.0) + 10 * source)
            x.zero_()
    assert own[1] == 1 + 10 * rank
    with sw.record() as log:
        sw.distribute_tensor(own, grid(4), [Shard(0)], src_data_rank=None)
    assert log == []


CASES = [default_pieces, constructors, sub_meshes, from_local_learns_lengths, the_source_rank_wins]


@pytest.mark.parametrize("case", CASES)
def test_simulated(case):
    sw.simulate(case, ranks=4)


def all_cases(rank):
    for case in CASES:
        case(rank)
    return len(CASES)


def test_on_processes():
    assert sw.launch(all_cases, ranks=4, timeout=60) == [len(CASES)] * 4


def test_a_constructor_allocates_only_the_piece():
    def body(rank):
        return sw.randn(1000, 100, device_mesh=grid(4), placements=[Shard(0)]).to_local().untyped_storage().nbytes()

    assert sw.simulate(body, ranks=4) == [250 * 100 * 4] * 4


@pytest.mark.parametrize(
    "init",
    [
        lambda x: torch.nn.init.constant_(x, 3),
        torch.nn.init.zeros_,
        torch.nn.init.xavier_normal_,
        torch.nn.init.kaiming_normal_,
        torch.nn.init.orthogonal_,
        torch.nn.init.eye_,
    ],
)
@pytest.mark.filterwarnings("ignore::shardwise.errors.FallbackWarning")
def test_init_functions_work_in_place(init):
    def body(rank):
        weight = torch.nn.Parameter(sw.distribute_tensor(values(5, 4), grid(sw.world_size()), [Shard(0)]))
        torch.manual_seed(0)
        assert init(weight) is weight
        return weight.full_tensor()

    (expected,) = sw.simulate(body, ranks=1)
    assert not torch.equal(expected, values(5, 4))
    torch.testing.assert_close(sw.simulate(body, ranks=3), [expected] * 3)


@pytest.mark.parametrize(
    ("placements", "error", "words"),
    [
        ([Shard(2)], ValueError, "tensor of 2 dims"),
        ([Shard(0), Shard(1)], ValueError, "one per axis"),
        ([Shard(0, (1, 2))], ValueError, "adding up to 6"),
        ([Shard(0, (1, 2, 3))], ValueError, "each of 2 ranks"),
        ([Shard(0, blocks=4)], ValueError, "blocks that divides"),
        ([Shard(0, unit=4)], ValueError, "unit that divides"),
        (Shard(0), TypeError, "must be a list"),
        ([0], TypeError, "must be a list"),
    ],
)
def test_bad_placements(placements, error, words):
    def body(rank):
        with pytest.raises(error, match=words):
            sw.zeros(6, 2, device_mesh=grid(2), placements=placements)

    sw.simulate(body, ranks=2)
