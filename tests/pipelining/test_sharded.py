"""Traced stages and the split backward on sharded tensors."""

import copy

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import shardwise as sw
from shardwise.pipelining import pipeline
from shardwise.pipelining.split_backward import input_pass, whole_backward
from shardwise.tensor.dtensor import wrap
from tests.pipelining.test_tracing import Skipping, rows


def test_a_pipe_runs_on_a_sharded_batch_without_gathering_it():
    torch.manual_seed(0)
    module, x, y = Skipping(), rows(7), rows(7)
    pipe, reference = pipeline(module, (rows(4), rows(4))), copy.deepcopy(module)
    wanted = reference(x, y)
    wanted.sin().sum().backward()

    def on_rank(rank, pipe):
        mesh = sw.make_mesh(dp=3)
        inputs = [sw.distribute_tensor(tensor, mesh, [sw.Shard(0)]) for tensor in (x, y)]
        with sw.record() as log:
            (output,) = pipe(*inputs)
        assert log == []
        output.sin().sum().backward()
        return output.full_tensor().detach(), [parameter.grad for parameter in pipe.parameters()]

    for found in sw.simulate(on_rank, (pipe,), ranks=3):
        torch.testing.assert_close(found, (wanted, [parameter.grad for parameter in reference.parameters()]))


@pytest.mark.parametrize("recompute", [False, True])
def test_split_backward_on_pieces_sends_what_one_backward_does(recompute):
    torch.manual_seed(0)
    tensors = [rows(3), rows(6), rows(6)]  # 3 rows leave one of 4 ranks with none

    def block(x, up, down):
        return ((x @ up).tanh() @ down @ up).tanh()

    def on_rank(rank, split):
        mesh = sw.make_mesh(dp=4, tp=2)
        cuts = [[sw.Shard(0), sw.Replicate()], [sw.Shard(0), sw.Shard(1)], [sw.Replicate(), sw.Shard(0)]]
        x, up, down = (sw.distribute_tensor(t, mesh, c).requires_grad_() for t, c in zip(tensors, cuts, strict=True))
        piece = x._local.detach().requires_grad_()
        arguments = (wrap(piece, x._layout), up, down)
        output = checkpoint(block, *arguments, use_reentrant=False) if recompute else block(*arguments)
        loss = output.full_tensor().sum()
        with sw.record() as log:
            if split:
                found, weight_pass = input_pass([loss], [torch.ones_like(loss)], [piece])
                assert up.grad is None
                weight_pass()
            else:
                found = whole_backward([loss], [torch.ones_like(loss)], [piece])
        return (
            sorted((event.op, event.nbytes) for event in log),
            found,
            [up.grad.full_tensor(), down.grad.full_tensor()],
        )

    plain = [tensor.clone().requires_grad_() for tensor in tensors]
    block(*plain).sum().backward()
    for split, whole in zip(*(sw.simulate(on_rank, (each,), ranks=8) for each in (True, False)), strict=True):
        assert split[0] == whole[0]
        torch.testing.assert_close(split[1], whole[1])
        torch.testing.assert_close(split[2], [plain[1].grad, plain[2].grad])


@pytest.mark.parametrize(("mesh", "ranks", "schedule"), [("pp=3", 3, "1f1b"), ("pp=3,dp=2", 6, "zero-bubble")])
def test_a_pipe_over_ranks_trains_as_one_device(mesh, ranks, schedule):
    """Its first and last stages share a weight, and an input and an activation skip the middle one."""

    class PerRow(Skipping):
        def forward(self, x, y):
            return super().forward(x, y) * len(x)

    torch.manual_seed(0)
    module, batch = PerRow(), {"x": rows(7), "y": rows(7)}
    pipe = pipeline(module, (rows(4), rows(4)))

    def on_rank(rank, pipe):
        model = sw.parallelize(pipe, sw.make_mesh(mesh), microbatches=4, schedule=schedule)
        loss = model.forward_backward(batch, loss_fn=lambda output, _: output[0].sin().mean())
        torch.optim.SGD(model.parameters(), lr=0.1).step()
        return loss, model.full_state_dict()

    results = sw.simulate(on_rank, (pipe,), ranks=ranks)
    loss = module(**batch).sin().mean()
    loss.backward()
    torch.optim.SGD(module.parameters(), lr=0.1).step()
    for found in results:
        torch.testing.assert_close(found, (loss, module.state_dict()))
