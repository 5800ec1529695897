"""A step inside the user's own autocast, checkpoints and forward mode."""

import copy

import pytest
import torch
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

import shardwise as sw
from tests.training import small


@pytest.mark.parametrize(("mesh", "options"), [("dp=2", {"microbatches": 2}), ("pp=2", {"schedule": "zero-bubble"})])
def test_the_callers_autocast_leaves_backward_alone(mesh, options):
    class Exact(small.Layer):
        @torch.autocast("cpu", enabled=False)
        def forward(self, input):
            return super().forward(input)

    def step(rank, model):
        model = sw.parallelize(model, sw.make_mesh(mesh), **options)
        with torch.autocast("cpu"):
            return model.forward_backward(batch, loss_fn=small.squared_error), small.gradients(model)

    model = small.seeded(lambda: torch.nn.Sequential(Exact(), Exact())).float()
    batch = {name: value.float() for name, value in small.regression().items()}
    expected = small.plain_step(model, batch, small.squared_error)
    small.assert_same_step(sw.simulate(step, (model,), ranks=2), expected, {"rtol": 1e-5, "atol": 1e-6})


@pytest.mark.parametrize("mesh", ["dp=2", "fsdp=2", "pp=2"])
def test_recompute_round_the_models_own_checkpoints(mesh):
    class Checkpointed(small.Layer):
        def forward(self, x):
            return checkpoint(super().forward, x * 2, use_reentrant=False)

    model = small.seeded(small.Tagger, layer=Checkpointed)
    small.assert_step_matches(model, small.tagging(), mesh, small.cross_entropy, recompute=True)


@pytest.mark.parametrize("mesh", ["dp=2", "tp=2"])
def test_forward_mode_is_refused_and_its_replacement_is_right(mesh):
    def run(rank, model):
        model = sw.parallelize(model, sw.make_mesh(mesh))
        found = torch.autograd.functional.jvp(lambda x: small.whole(model(x)), x, tangent)[1]
        if not rank:  # the level is the whole process's
            with forward_ad.dual_level(), pytest.raises(sw.ShardwiseError, match="Forward-mode"):
                model[0].weight * forward_ad.make_dual(x[0], tangent[0])
        return found

    model, (x, tangent) = small.seeded(small.mlp).requires_grad_(False), small.regression().values()
    expected = torch.autograd.functional.jvp(copy.deepcopy(model), x, tangent)[1]
    torch.testing.assert_close(sw.simulate(run, (model,), ranks=2), [expected] * 2, **small.EXACT)
