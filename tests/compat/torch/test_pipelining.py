import copy

import pytest
import torch
from torch import nn
from torch.distributed import pipelining as theirs
from torch.nn.functional import mse_loss
from torch.testing import assert_close

import shardwise as sw
from shardwise.compat.torch.device_mesh import init_device_mesh
from shardwise.compat.torch.pipelining import (
    PipelineStage,
    Schedule1F1B,
    ScheduleGPipe,
    ScheduleZBVZeroBubble,
    pipeline,
)
from shardwise.compat.torch.pipelining.microbatch import split_args_kwargs_into_chunks
from shardwise.compat.torch.pipelining.schedules import PipelineScheduleMulti, get_schedule_class
from shardwise.compat.torch.tensor import Shard, distribute_module, distribute_tensor
from tests.compat.torch.scripts import gradients, layers


def test_shapes_change_gradients_accumulate_and_eval_adds_none():
    def body(rank):
        model, x, target = layers(2)
        plain = copy.deepcopy(model)
        stage = PipelineStage(model[rank], rank, 2, "cpu", input_args=(x[:1],))
        schedule = get_schedule_class("1f1b")(stage, 2, lambda out, to, scale: mse_loss(out, to) * scale)
        for rows in (12, 4):
            schedule.step(x[:rows], target=target[:rows], loss_kwargs={"scale": 3})
            (mse_loss(plain(x[:rows]), target[:rows]) * 3).backward()
        losses = [None]
        with torch.no_grad():
            output = schedule.eval(x[:5], target=target[:5], losses=losses, loss_kwargs={"scale": 1})
            with pytest.raises(RuntimeError, match="eval"):
                schedule.step(x, target=target)
        assert_close(gradients(model[rank]), gradients(plain[rank]))
        assert_close(output, plain(x[:5]).detach() if rank else None)
        assert len(losses) == 1 + rank

    sw.simulate(body, ranks=2)


class Tied(nn.Module):
    """It is written for PyTorch's pipelining, and both stages use `first`."""

    def __init__(self):
        super().__init__()
        self.first, self.second, self.third = (nn.Linear(6, 6).double() for _ in range(3))

    def forward(self, x, shift):
        hidden = self.first(x).tanh()
        theirs.pipe_split()
        hidden = self.second(hidden) * (2 if len(x) == 1 else 1) + shift
        return self.first(self.third(hidden))


def test_traced_stages_with_pytorchs_split_points_and_a_shared_weight():
    _, x, target = layers(1)
    model = Tied()
    pipe = pipeline(model, (x[:2],), {"shift": x[:2]}, {"third": theirs.SplitPoint.BEGINNING})
    assert pipe.num_stages == 3

    def body(rank, pipe):
        stage = pipe.build_stage(rank, "cpu")
        schedule = ScheduleGPipe(stage, 3, nn.MSELoss(reduction="sum"), scale_grads=False)
        for _ in range(2):
            schedule.step(x[:5], shift=x[5:10], target=target[:5])
        return gradients(stage.submod)

    found = sw.simulate(body, (pipe,), ranks=3)
    for rows, shift, wanted in zip(*(each.tensor_split(3) for each in (x[:5], x[5:10], target[:5])), strict=True):
        (2 * mse_loss(model(rows, shift), wanted, reduction="sum")).backward()
    expected = gradients(model)
    assert {name for own in found for name in own} == expected.keys()
    for own in found:
        assert_close(own, {name: expected[name] for name in own})
    with pytest.raises(NotImplementedError, match="split_spec"):
        pipeline(model, (x, x), split_policy=lambda graph: graph)


def test_a_sharded_batch_meets_its_plain_targets():
    def body(rank):
        mesh = init_device_mesh("cpu", (2, 3), mesh_dim_names=("pp", "dp"))
        model, x, target = layers(2)
        plain, index = copy.deepcopy(model), mesh.get_local_rank("pp")
        stage = PipelineStage(distribute_module(model[index], mesh["dp"]), index, 2, "cpu", group=mesh.get_group("pp"))
        output = Schedule1F1B(stage, 2, mse_loss).step(distribute_tensor(x, mesh["dp"], [Shard(0)]), target=target)
        mse_loss(plain(x), target).backward()
        assert_close(gradients(model[index]), gradients(plain[index]))
        if index:
            assert_close(output.full_tensor(), plain(x))

    sw.simulate(body, ranks=6)


def test_hooks_and_dw_builders_see_every_microbatch():
    def body(rank):
        model, x, target = layers(4)
        calls = []
        node = torch.autograd.graph.get_gradient_edge(model[rank][0].weight).node
        node.register_hook(lambda *_: calls.append("node"))
        model[rank][2].weight.register_post_accumulate_grad_hook(lambda _: calls.append("leaf"))
        for builder in (None, (lambda: lambda: calls.append("dw")) if rank else None):
            stages = [PipelineStage(model[i], i, 4, "cpu", dw_builder=builder) for i in (rank, 3 - rank)]
            ScheduleZBVZeroBubble(stages, 4, mse_loss).step(x, target=target)
        return [calls.count(kind) for kind in ("node", "leaf", "dw")]

    assert sw.simulate(body, ranks=2) == [[8, 8, 0], [8, 8, 8]]


def test_a_written_schedule_and_mistakes():
    def body(rank):
        model, x, target = layers(2)
        stage = PipelineStage(model[rank], rank, 2, "cpu")
        schedule = PipelineScheduleMulti([stage], 2)
        with pytest.raises(NotImplementedError, match="pipeline_order"):
            schedule.step(x)
        schedule.pipeline_order = {r: [f"{r}F1", None, f"{r}F0", f"{r}B0", f"{r}B1"] for r in range(2)}
        assert_close(schedule.step(x), model(x).detach() if rank else None)
        with pytest.raises(ValueError, match="schedules differ"):
            ScheduleGPipe(stage, 2, mse_loss if rank else None).step(x, target=target)
        with pytest.raises(ValueError, match=rf"with the stages \[{rank}\] here"):
            ScheduleGPipe(PipelineStage(model[rank], 1 - rank, 2, "cpu"), 2)
        with pytest.raises(TypeError, match="a list"):
            ScheduleZBVZeroBubble(stage, 4)

    sw.simulate(body, ranks=2)


def test_few_samples_make_fewer_chunks():
    call = (torch.arange(3),), {"y": torch.arange(6)}, 4
    assert_close(split_args_kwargs_into_chunks(*call), theirs.microbatch.split_args_kwargs_into_chunks(*call))
