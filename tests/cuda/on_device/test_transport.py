"""The transport on CUDA tensors: over NCCL, and through the host where ranks share a GPU."""

import os

import pytest
import torch

import shardwise as sw
from shardwise import collectives
from shardwise.runtime.world import current
from tests.collectives.properties import check_all
from tests.cuda import stand_in
from tests.runtime.processes import python
from tests.transport.ranks import failure
from tests.transport.test_started import start_everything

three_gpus = pytest.mark.skipif(torch.cuda.device_count() < 3, reason="needs three GPUs")
on_stand_in = pytest.mark.skipif(stand_in.GPUS < 3, reason="looks into the stand-in for NCCL")


@pytest.fixture
def one_gpu(monkeypatch):
    """For the processes that a test starts."""
    monkeypatch.setenv("STAND_IN_GPUS", "1")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0])


def pass_messages(rank, both_first=False):
    message = {"x": torch.arange(3, device="cuda") + rank, "none": torch.empty(0).cuda(), "host": torch.ones(1).cpu()}
    if rank == 0 or (both_first and rank == 2):
        collectives.send(message, 2 - rank)
    if rank == 2 or (both_first and rank == 0):
        got = collectives.recv(2 - rank)
        assert got["x"].tolist() == [2 - rank + i for i in range(3)]
        assert [each.device.type for each in got.values()] == ["cuda", "cuda", "cpu"]


def use_everything(rank):
    transports = check_all(rank, 30, device="cuda")
    start_everything(rank, "cuda")
    pass_messages(rank)
    large = torch.full((2,), 60000.0, dtype=torch.float16, device="cuda")
    assert collectives.all_reduce(large, scale=0.25).tolist() == pytest.approx([45000] * 2, rel=2e-3)
    with pytest.raises(KeyError), current().everyone.recovering():
        work = collectives.all_reduce(large, async_op=True)
        collectives.barrier()
        if rank == 1:
            raise KeyError(work)
        collectives.all_reduce(large)
    with current().everyone.recovering():
        assert collectives.all_reduce(torch.ones(1, device="cuda")).item() == 3
    return transports, failure(collectives.all_reduce, torch.ones(2 + rank, device="cuda"))


@three_gpus
def test_collectives_agree_with_the_plain_computation(capfd):
    for transports, text in sw.launch(use_everything, ranks=3):
        assert "nccl" in transports
        assert "all_reduce(sum) float32[2]" in text and "all_reduce(sum) float32[4]" in text
    assert "share a GPU" not in capfd.readouterr().err


def share_a_gpu(rank):
    transports = check_all(rank, 12, device="cuda")
    torch.set_default_device("cuda")
    start_everything(rank, "cuda")
    start_everything(rank, "cpu")
    pass_messages(rank, both_first=True)
    return transports, current().everyone.overlaps(current().device)


@pytest.mark.parametrize("transport", ["shm", "gloo"])
def test_ranks_that_share_a_gpu_go_through_the_host_and_say_so_once(transport, one_gpu, capfd, monkeypatch):
    monkeypatch.setenv("SHARDWISE_TRANSPORT", transport)
    assert sw.launch(share_a_gpu, ranks=3) == [({transport}, False)] * 3
    assert capfd.readouterr().err.count("ranks share a GPU") == 1


def look_into_nccl(rank):
    from tests.cuda.stand_in import counters, nccl

    sw.init()
    whole = torch.ones(3 << 19, dtype=torch.bfloat16, device="cuda")
    shard, small = whole[: 1 << 19].clone(), [whole[:n].clone() for n in (4, 7)]
    torch.cuda.reset_peak_memory_stats()
    with counters.syncs() as syncs:
        collectives.all_reduce(whole, out=whole)
        collectives.reduce_scatter(whole, out=shard)
        collectives.all_gather(shard, sizes=[len(shard)] * 3, out=whole)
    assert not syncs and torch.cuda.max_memory_allocated() == torch.cuda.memory_allocated()
    assert list(nccl.latest) == [
        ("allreduce", torch.bfloat16, whole.data_ptr()),
        ("_reduce_scatter_base", torch.bfloat16, shard.data_ptr(), whole.data_ptr()),
        ("_allgather_base", torch.bfloat16, whole.data_ptr(), shard.data_ptr()),
    ]
    assert whole.eq(9).all()

    nccl.calls.clear()
    shards = collectives.reduce_scatter([small[0], whole, small[1]])
    assert [set(each.tolist()) for each in collectives.all_gather(shards)] == [{3}, {27}, {3}]
    assert nccl.calls == {"_reduce_scatter_base": 2, "_allgather_base": 2}  # the large one alone, and the rest padded

    with pytest.raises(KeyError), current().everyone.recovering():
        raise KeyError
    with current().everyone.recovering():
        collectives.all_reduce(small[0])
    current().fabric.close()
    assert nccl.endings == ["abort", "shutdown"]


@on_stand_in
def test_equal_shards_travel_in_place_in_their_own_dtype_and_communicators_end():
    sw.launch(look_into_nccl, ranks=3)


def wait_in_backward(rank):
    sw.init()
    x = torch.ones(2, device="cuda", requires_grad=True)
    on_each_group = [collectives.all_reduce(x, group=group) for group in ([0, 1], [1, 0])]
    with pytest.raises(sw.CollectiveError) as caught:
        on_each_group[rank].sum().backward()
    return str(caught.value)


def test_a_deadlock_in_backward_is_named():
    for text in sw.launch(wait_in_backward, ranks=2, timeout=30):
        assert text.startswith("deadlock: ranks 0, 1") and text.count("test_transport.py:") == 2


@pytest.mark.parametrize(("device", "notices"), [("auto", 1), ("cpu", 0)])
def test_the_first_command_works_with_one_gpu(device, notices, one_gpu):
    options = "--steps", 1, "--seq-len", 8, "--dtype", "float32", "--device", device
    code, output, errors = python("-m", "shardwise", "train", *options)
    assert code == 0 and "The losses match" in output, errors
    assert errors.count("ranks share a GPU") == notices
