"""The logic of the CUDA path, with CPU tensors taken for CUDA ones and Gloo standing in for NCCL."""

import functools
from datetime import timedelta

import torch
import torch.distributed as dist

import shardwise as sw
from shardwise.runtime.world import current
from shardwise.transport.nccl import AnyDeviceGroup
from tests.collectives.properties import check_all
from tests.transport.ranks import failure


def as_if_on_gpus(rank):
    world = current()
    make_cpu_group, store = world.fabric._make_group, dist.group.WORLD.get_group_store()

    def make_group(ranks):
        def stand_in(members):
            prefixed = dist.PrefixStore(f"{ranks}/{members}", store)
            return dist.ProcessGroupGloo(
                prefixed, members.index(ranks.index(rank)), len(members), timedelta(seconds=60)
            )

        return AnyDeviceGroup(make_cpu_group(ranks), stand_in, check=True, on_device=lambda tensor: True)

    world.group = functools.cache(make_group)
    world.everyone = world.group((0, 1, 2))
    transports = check_all(rank, 12, ["all_reduce", "reduce_scatter", "all_gather", "all_to_all", "broadcast"])
    if rank == 0:
        sw.collectives.send({"x": torch.arange(3), "none": torch.empty(0)}, 2)
    if rank == 2:
        assert sw.collectives.recv(0)["x"].tolist() == [0, 1, 2]
    return transports, failure(sw.collectives.all_reduce, torch.ones(2 + rank))


def test_collectives_agree_with_the_plain_computation():
    for transports, text in sw.launch(as_if_on_gpus, ranks=3):
        assert "nccl" in transports
        assert "all_reduce(sum) float32[2]" in text and "all_reduce(sum) float32[4]" in text
