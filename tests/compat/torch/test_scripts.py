"""The same scripts under both prefixes, and on one device."""

import pytest
import torch.distributed as dist
from torch import nn
from torch.nn import functional
from torch.testing import assert_close

import shardwise as sw
from tests.compat.torch import scripts
from tests.compat.torch.scripts import OURS, THEIRS

SCHEDULES = scripts.SINGLE + scripts.LOOPED + scripts.FOLDED


@pytest.mark.parametrize("ranks", [2, 3])
def test_tensor_parallel_styles_match_one_device(ranks):
    for found in sw.simulate(lambda rank: scripts.tensor_parallel(OURS, ranks), ranks=ranks):
        assert_close(found, scripts.trained(*scripts.language_model()))


@pytest.mark.parametrize("ranks", [2, 3])
@pytest.mark.parametrize("name", SCHEDULES)
def test_hand_made_stages_match_one_device(name, ranks):
    found = sw.simulate(lambda rank: scripts.hand_made_stages(OURS, name, rank, ranks), ranks=ranks)
    model, x, target = scripts.layers(ranks if name in scripts.SINGLE else 2 * ranks)
    functional.mse_loss(model(x), target).backward()
    [(output, losses)] = [scores for scores, _ in found if scores]
    assert_close(output, model(x))
    assert_close(losses, (output - target).square().view(6, -1).mean(1))
    grads = {index: grads for _, own in found for index, grads in own.items()}
    assert_close(grads, dict(enumerate(map(scripts.gradients, model))))


def on_two_ranks(rank):
    for name in SCHEDULES:
        assert_close(*(scripts.hand_made_stages(prefix, name, rank, 2) for prefix in (OURS, THEIRS)))
    assert_close(*(scripts.tensor_parallel(prefix, 2) for prefix in (OURS, THEIRS)))


def on_four_ranks(rank):
    found = scripts.two_axes(OURS)
    assert_close(found, scripts.two_axes(THEIRS))
    model, x, target = scripts.layers(2)
    functional.mse_loss(model(x), target).backward()
    assert_close(found[0], scripts.gradients(model))

    d = scripts.imports(OURS)
    mesh = d.init_device_mesh("cpu", (2, 2), mesh_dim_names=("pp", "dp"), backend_override={"pp": "gloo"})
    assert dist.get_backend(mesh["pp"].get_group()) == "gloo"
    assert d.init_device_mesh("cpu", (4,)).get_group() is dist.group.WORLD
    if rank == 3:  # the others need not take part, and the groups that follow still match
        assert dist.get_process_group_ranks(d.DeviceMesh("cpu", [3, 0]).get_group()) == [3, 0]
    again = d.DeviceMesh.from_group(mesh.get_all_groups(), "cpu", [[0, 1], [2, 3]], mesh_dim_names=("a", "b"))
    assert again.get_group("a") is mesh.get_group("pp")

    def fully_sharded(module):
        from torch.distributed.fsdp import fully_shard

        return fully_shard(module, mesh=dist.DeviceMesh.from_group(mesh.get_group("dp"), "cpu"))

    stage, part = mesh.get_coordinate()
    for wrap in (
        lambda module: nn.parallel.DistributedDataParallel(module, process_group=mesh.get_group("dp")),
        fully_sharded,
    ):
        model, x, target = scripts.layers(4)
        expected, *_ = scripts.layers(4)
        functional.mse_loss(expected(x), target).backward()
        own = [d.PipelineStage(wrap(model[i]), i, 4, "cpu", group=mesh.get_group("pp")) for i in (stage, stage + 2)]
        d.ScheduleInterleavedZeroBubble(own, 3, functional.mse_loss).step(
            x.chunk(2)[part], target=target.chunk(2)[part]
        )
        for index in (stage, stage + 2):
            assert_close(scripts.gradients(model[index]), scripts.gradients(expected[index]))


@pytest.mark.slow
@pytest.mark.parametrize(("body", "ranks"), [(on_two_ranks, 2), (on_four_ranks, 4)])
def test_both_prefixes_agree(body, ranks):
    assert sw.launch(body, ranks=ranks, timeout=120) == [None] * ranks
