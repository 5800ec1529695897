"""Hooks see a step's finished gradient, and the replicas never sum different parameters' gradients."""

import pytest
import torch
from torch import nn

import shardwise as sw
from shardwise.tensor.grad_reduction import deferred
from shardwise.transport.group import Group
from tests.training import small
from tests.training.test_live import BATCH, assert_as_on_one_device


def backward(model, loop=False):
    if hasattr(model, "forward_backward") and not loop:
        model.forward_backward(BATCH, loss_fn=small.cross_entropy)
    else:
        small.cross_entropy(model(BATCH["tokens"]), BATCH).backward()


@pytest.mark.parametrize("early", [True, False])
@pytest.mark.parametrize(
    ("mesh", "microbatches", "loop"),
    [("dp=3", 1, False), ("fsdp=2", 2, False), ("dp=2,pp=2", 3, False), ("fsdp=2", 1, True), ("dp=2", 1, True)],
)
def test_hooks_run_once_on_the_finished_gradient(mesh, microbatches, loop, early):
    def program(model, place, rank):
        calls = []

        def descend(parameter):
            calls.append(parameter)
            parameter.data.sub_(parameter.grad)

        model = model if early else place(model)
        removed = [each.register_hook(torch.zeros_like) for each in model.parameters()]
        for parameter in model.parameters():
            parameter.register_hook(lambda grad: grad.clamp(-0.02, 0.02))
            parameter.register_post_accumulate_grad_hook(descend)
        model = place(model) if early else model
        for handle in removed:
            handle.remove()
        for _ in range(2):  # the second adds to the first
            backward(model, loop)
        assert sorted(map(id, calls)) == sorted(2 * list(map(id, model.parameters())))
        return model.full_state_dict() if hasattr(model, "full_state_dict") else dict(model.state_dict())

    assert_as_on_one_device(program, small.seeded(small.Tagger), mesh, microbatches=microbatches)


def test_a_failed_step_runs_no_hooks():
    def run(rank, model):
        sw.parallelize(model, sw.make_mesh(dp=2), microbatches=2)
        backward(model)
        before, calls = small.gradients(model), []
        model.layers[2].linear.weight.register_hook(calls.append)
        model.layers[2].linear.weight.register_post_accumulate_grad_hook(calls.append)
        model.embedding.register_full_backward_pre_hook(lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            backward(model)
        assert not calls
        torch.testing.assert_close(small.gradients(model), before, rtol=0, atol=0)

    sw.simulate(run, (small.seeded(small.Tagger),), ranks=2)


class Either(nn.Module):
    def __init__(self):
        super().__init__()
        self.choices = nn.ModuleList(nn.Linear(6, 6) for _ in range(2))

    def forward(self, x):
        return self.choices[sw.rank() % 2](x)


@pytest.mark.parametrize("compares", [True, False])
@pytest.mark.parametrize(("mesh", "loop"), [("dp=3", False), ("dp=3", True), ("fsdp=3", False)])
def test_ranks_that_reach_different_parameters_raise(mesh, loop, compares, monkeypatch):
    def run(rank, model):
        sw.parallelize(model, sw.make_mesh(mesh))
        with pytest.raises(sw.CollectiveError, match=r"must reach the same parameters|disagree"):
            backward(model, loop)

    monkeypatch.setattr(Group, "compares_calls", compares)
    sw.simulate(run, (small.seeded(small.Tagger, layer=Either),), ranks=3)


@pytest.mark.parametrize(("mesh", "loop"), [("dp=3", False), ("dp=2,fsdp=2", False), ("dp=2,fsdp=2", True)])
def test_a_transport_that_compares_no_calls_gives_the_same_sums(mesh, loop, monkeypatch):
    def program(model, place, rank):
        model.unused = nn.Parameter(torch.ones(3, dtype=torch.float64))
        model = place(model)
        for _ in range(2):
            backward(model, loop)
        return small.gradients(model)

    monkeypatch.setattr(Group, "compares_calls", False)
    assert_as_on_one_device(program, small.seeded(small.Tagger), mesh)


def test_a_union_takes_zeros_from_ranks_that_missed_a_parameter_in_one_call():
    def run(rank):
        mesh = sw.make_mesh(dp=3)
        weights = [sw.ones(2, device_mesh=mesh, requires_grad=True) for _ in range(3)]
        for _ in range(2):
            with sw.record() as log, deferred(weights, union=True):
                if rank:
                    (weights[rank]._local * rank).sum().backward()
        assert len(log) == 1
        return [each.grad if each.grad is None else each.grad.tolist() for each in weights]

    assert sw.simulate(run, ranks=3) == [[None, [2, 2], [4, 4]]] * 3
