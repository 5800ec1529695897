"""`sw.check` passes a right mesh, and says where a wrong one first differs."""

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.overrides import handle_torch_function, has_torch_function

import shardwise as sw
from tests import models
from tests.training import small


def centring():
    """A new op each time, since a rule is registered for good. It mixes the rows."""

    def centred(x):
        return handle_torch_function(centred, (x,), x) if has_torch_function((x,)) else x - x.mean(0)

    return centred


class Apply(nn.Module):
    def __init__(self, op):
        super().__init__()
        self.op = op

    def forward(self, x):
        return self.op(x)


class Net(nn.Module):
    def __init__(self, op):
        super().__init__()
        torch.manual_seed(0)
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.Linear(4, 4), Apply(each)) for each in (torch.tanh, op, torch.tanh)
        )

    def forward(self, x, labels):
        for block in self.blocks:
            x = block(x)
        return functional.mse_loss(x, labels)


def rows():
    generator = torch.Generator().manual_seed(0)
    return {name: torch.randn(8, 4, generator=generator) for name in ("x", "labels")}


@pytest.mark.parametrize(
    ("name", "mesh", "options"),
    [("gpt2", "pp=2,tp=2", {"microbatches": 2}), ("llama", "fsdp=2", {"compute_dtype": torch.bfloat16})],
)
def test_a_right_mesh_passes_and_the_model_is_left_alone(name, mesh, options):
    model = models.build(name, dropout=0.5).float()
    state = torch.get_rng_state()
    report = sw.check(model, models.batch(name), mesh, **options)
    assert report.ok and 0 < report.max_error < (0.1 if "compute_dtype" in options else 1e-5)
    assert model.training and all(type(each) is nn.Parameter and each.grad is None for each in model.parameters())
    assert torch.equal(state, torch.get_rng_state())
    assert "matches one device" in str(report) and "gathering: none" in str(report)
    assert len(report.ranks) == models.ranks_of(mesh)


def test_weights_and_traffic_are_counted():
    report = sw.check(Net(torch.tanh), rows(), "fsdp=2")
    assert [rank.weight_bytes for rank in report.ranks] == [3 * 10 * 4] * 2
    assert report.ranks[0].traffic["reduce_scatter"] == 3 * 20 * 4
    assert "120 B" in str(report)


@pytest.mark.parametrize("mesh", ["dp=2", "pp=2,fsdp=2"])
def test_it_catches_a_wrong_custom_rule(mesh):
    op = centring()
    sw.register_rule(op, "b i -> b i")
    report = sw.check(Net(op), rows(), mesh, microbatches=1)
    assert not report.ok and report.max_error > 0.01
    assert "First module that differs: blocks.1.1 (in its output)" in str(report)
    sw.register_rule(op, "_ i -> _ i")
    assert sw.check(Net(op), rows(), mesh, microbatches=1).ok


def test_it_catches_a_fault_that_only_backward_has():
    class Scaled(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.clone()

        @staticmethod
        def backward(ctx, gradient):
            return gradient / len(gradient)

    def op(x):
        return sw.local_map(Scaled.apply, getattr(x, "placements", None))(x)

    report = sw.check(Net(op), rows(), "dp=2")
    assert not report.ok and report.loss_error < 1e-6
    assert "First module that differs: blocks.1.0 (in its gradients" in str(report)


def test_it_lists_the_ops_that_fell_back():
    report = sw.check(Net(lambda x: x + torch.linalg.svdvals(x)), rows(), "dp=2")
    assert report.ok and len(report.fallbacks) == 1 and "svdvals" in str(report)


def test_a_meta_model_with_a_loss_function(tmp_path):
    plain = models.build("llama")
    plain.save_pretrained(tmp_path)
    with torch.device("meta"):
        model = type(plain)(plain.config)
    batch = {"input_ids": models.batch("llama")["input_ids"]}
    assert sw.check(
        model, batch, "fsdp=2", weights=tmp_path, loss_fn=lambda output, _: output.logits.square().mean()
    ).ok
    with pytest.raises(ValueError, match="no loss"):
        sw.check(plain, batch, "dp=2")


def test_a_loss_that_is_not_finite_does_not_pass():
    report = sw.check(Net(lambda x: x * torch.nan), rows(), "dp=2")
    assert not report.ok and "not finite" in str(report)


@pytest.mark.parametrize(("mesh", "options"), [("dp=2", {}), ("dp=2", {"microbatches": 2}), ("pp=2", {})])
def test_the_ranks_shares_of_the_work_add_up(mesh, options):
    report = sw.check(small.seeded(small.Tagger, 4), small.tagging(8), mesh, loss_fn=small.cross_entropy, **options)
    assert sum(report.work) == pytest.approx(1) and max(report.work) < 0.75
