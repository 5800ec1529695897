import io
import pickle

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.testing import assert_close

import shardwise as sw
from shardwise.compat.torch.device_mesh import DeviceMesh, init_device_mesh
from shardwise.compat.torch.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor, zeros
from shardwise.compat.torch.tensor.parallel import ColwiseParallel, parallelize_module
from tests.compat.torch.test_tensor import values

pytestmark = pytest.mark.filterwarnings("ignore:A pickled DTensor")


def reloaded(value):
    file = io.BytesIO()
    torch.save(value, file)
    file.seek(0)
    return torch.load(file, weights_only=True)


def test_each_rank_loads_what_it_saved():
    def body(rank):
        mesh, whole = init_device_mesh("cpu", (3,)), values(4, 6)
        sharded = distribute_tensor(whole, mesh, [Shard(0)])
        averaged = DTensor.from_local(whole * rank, mesh, [Partial("avg")])
        for x in (sharded, sharded.t(), sharded.t().flatten(), sharded.sum(0), averaged):
            assert_close(reloaded(x).full_tensor(), x.full_tensor())
        part = reloaded(distribute_tensor(whole, DeviceMesh("cpu", [0, 2]), [Shard(1)]))
        assert_close(part.full_tensor(), torch.empty(0).double() if rank == 1 else whole)

        weight = reloaded(nn.Parameter(distribute_tensor(whole, mesh)))
        (weight * sharded).sum().backward()
        assert isinstance(weight, nn.Parameter)
        assert_close(weight.grad.full_tensor(), whole)

        first, second = (parallelize_module(nn.Linear(6, 4).double(), mesh, ColwiseParallel()) for _ in range(2))
        second.load_state_dict(reloaded(first.state_dict()))
        assert_close(second(whole), first(whole))

    sw.simulate(body, ranks=3)


def test_another_ranks_shard_is_refused():
    def body(rank):
        mesh = init_device_mesh("cpu", (2, 2))
        x = distribute_tensor(values(4), mesh, [Replicate(), Shard(0)])
        saved = sw.collectives.all_gather_object(pickle.dumps(x))
        assert_close(pickle.loads(saved[rank ^ 2]).full_tensor(), values(4))
        with pytest.raises(ValueError, match="needs another"):
            pickle.loads(saved[rank ^ 1])
        return saved[0]

    with pytest.warns(UserWarning, match="a file of its own"):
        saved = sw.simulate(body, ranks=4)[0]
    with pytest.raises(sw.RankError, match="not all here"):
        sw.simulate(lambda rank: pickle.loads(saved), ranks=2)


def checkpointed(rank, folder):
    mesh, whole = init_device_mesh("cpu", (3,)), values(4, 6)
    cuts = [Shard(0), Shard(1), Replicate(), Shard(1, blocks=2)]
    state = {str(i): distribute_tensor(whole, mesh, [cut]) for i, cut in enumerate(cuts)}
    state |= {"scalar": state["0"].sum(), "empty": state["0"][:0].clone()}
    dcp.save(state, checkpoint_id=folder)
    loaded = {str(i): zeros(4, 6, dtype=whole.dtype, device_mesh=mesh, placements=[cuts[i - 1]]) for i in range(4)}
    loaded |= {name: torch.zeros_like(state[name]) for name in ("scalar", "empty")}
    dcp.load(loaded, checkpoint_id=folder)
    assert_close(*({name: x.full_tensor() for name, x in each.items()} for each in (loaded, state)))
    with pytest.raises(dcp.CheckpointException, match="Redistribute it"):
        dcp.save({"x": DTensor.from_local(whole, mesh, [Partial()])}, checkpoint_id=folder / "partial")

    model = nn.parallel.DistributedDataParallel(nn.Linear(1, 1), device_mesh=mesh)
    model(torch.tensor([float(rank)])).backward()
    assert_close(model.module.weight.grad, torch.ones(1, 1))
    dist.barrier()


@pytest.mark.slow
def test_distributed_checkpoints_reshard_and_ddp_takes_a_mesh(tmp_path):
    sw.launch(checkpointed, (tmp_path,), ranks=3)
