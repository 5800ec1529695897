"""Steps whose products are oneDNN's. They are in float32, and the oracle is in float64."""

import copy

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import shardwise as sw
from shardwise.pipelining.products import Products
from shardwise.tensor.local_linear import local_linear
from tests.training import small
from tests.training.test_zero_rows import Mixing, tagger

ROUNDING = {"rtol": 1e-5, "atol": 1e-5, "check_dtype": False}


def assert_step_matches(model, mesh, **options):
    found = small.step_on_mesh(copy.deepcopy(model).float(), small.tagging(), mesh, small.cross_entropy, **options)
    small.assert_same_step(found, small.plain_step(model, small.tagging(), small.cross_entropy), ROUNDING)


@pytest.mark.parametrize(
    ("mesh", "options"),
    [
        ("dp=3", {"microbatches": 2}),
        ("fsdp=2,tp=2", {"recompute": True}),
        ("pp=3", {"microbatches": 4}),
        ("pp=2", {"microbatches": 4, "schedule": "zero-bubble"}),
        ("pp=2,tp=2", {"microbatches": 3, "schedule": "zero-bubble"}),
    ],
)
def test_a_step_is_the_one_device_step(mesh, options, onednn_calls):
    model = tagger()
    model.layers[0].up.weight.requires_grad_(False)
    model.layers[2].down.weight = model.layers[1].down.weight
    assert_step_matches(model, mesh, **options)
    assert onednn_calls


def test_a_fused_head(onednn_calls):
    model = tagger()
    model.embedding = nn.Embedding(600, 6).double()
    assert_step_matches(model, "dp=2", microbatches=2)
    assert any(600 in shapes for shapes in onednn_calls)


@pytest.mark.parametrize("reentrant", [False, True])
def test_the_models_own_checkpointing(reentrant, onednn_calls):
    class Checkpointed(Mixing):
        def forward(self, x):
            return checkpoint(super().forward, x, use_reentrant=reentrant)

    assert_step_matches(small.seeded(small.Tagger, layer=Checkpointed), "pp=2", microbatches=3)
    assert onednn_calls


@pytest.mark.parametrize("bias", [None, torch.ones(5), torch.ones(10)[::2]])
def test_the_result_is_a_view_only_where_pytorchs_is(bias, onednn_calls):
    """A view loses its hooks when it is written to, and one from `no_grad` cannot be written to at all."""
    weight = torch.ones(5, 4)
    for x in (torch.ones(4), torch.ones(3, 4), torch.ones(2, 3, 4), torch.ones(3, 2, 4).transpose(0, 1)):
        found, expected = local_linear(x, weight, bias), torch.nn.functional.linear(x, weight, bias)
        assert torch.equal(found, expected) and found._is_view() == expected._is_view()


def test_a_hook_on_an_output_that_is_then_written_to(onednn_calls):
    class Hooked(nn.Linear):
        def forward(self, x):
            output = super().forward(x)
            output.register_hook(lambda gradient: gradient * 2)
            return output.add_(x)

    assert_step_matches(small.seeded(small.Tagger, layer=lambda: Hooked(6, 6, bias=False)), "dp=2")


def test_a_pipeline_puts_the_weights_gradients_off(onednn_calls):
    def run(rank):
        mesh = sw.make_mesh("dp=1")
        weight = sw.distribute_tensor(torch.ones(3, 4), mesh, [sw.Replicate()]).requires_grad_()
        x = torch.ones(2, 4, requires_grad=True)
        output = torch.nn.functional.linear(x, weight)._local
        products = Products([output], {id(weight._local)})
        assert products.outweigh([x])
        products.backward([output], [torch.ones(2, 3)], defer=True)
        assert weight.grad is None
        with torch.no_grad():
            x.zero_()  # as the next microbatch may
        products.finish()
        return x.grad, weight.grad.full_tensor()

    torch.testing.assert_close(sw.simulate(run, ranks=1)[0], (torch.full((2, 4), 3.0), torch.full((3, 4), 2.0)))
    assert len(onednn_calls) == 3
