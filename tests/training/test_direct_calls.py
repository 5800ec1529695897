import diffusers
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import shardwise as sw
from tests.training import small
from tests.training.test_live import assert_as_on_one_device

X = small.regression()["input"]


class Coder(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.decoder, self.middle = small.mlp(2), small.mlp(2), nn.Linear(6, 6)
        self.encoder.insert(0, nn.ReLU(inplace=True))

    def encode(self, x):
        return self.middle(self.encoder(x)) + x

    def decode(self, z):
        return checkpoint(self.decoder, z, use_reentrant=False)

    def forward(self, x):
        return self.decode(self.encode(x))


@pytest.mark.parametrize("mesh", ["dp=3", "fsdp=2", "dp=2,tp=2"])
def test_other_methods_give_plain_values_and_whole_gradients(mesh):
    def program(model, place, rank):
        model, rows = place(model), []
        model.encoder[1].register_forward_hook(lambda _, args, out: rows.append(len(getattr(out, "_local", out))))
        output = model.decode(model.encode(X.clone()))
        output.square().mean().backward()
        with torch.inference_mode():
            again = model.encode(X.clone())
        assert type(output) is type(again) is torch.Tensor
        assert max(rows) <= 4 or not hasattr(model, "forward_backward")
        return output, again, small.gradients(model)

    plan = {"*coder.?.weight": sw.Shard(0)} if "tp" in mesh else None
    assert_as_on_one_device(program, small.seeded(Coder), mesh, plan=plan)


def test_ranks_with_different_inputs_may_only_evaluate():
    def run(rank, model):
        sw.parallelize(model, sw.make_mesh(dp=2))
        with pytest.raises(sw.CollectiveError, match="passed different tensors"):
            model.encode(X + rank)
        with torch.no_grad():
            return model.encode(X + rank)

    model = small.seeded(Coder)
    torch.testing.assert_close(sw.simulate(run, (model,), ranks=2), [model.encode(X + rank) for rank in range(2)])


@pytest.mark.slow
def test_a_vae_encodes_and_decodes():
    def program(model, place, rank):
        model = place(model)
        latents = model.encode(images).latent_dist.sample(torch.Generator().manual_seed(1))
        model.decode(latents).sample.square().mean().backward()
        return latents, small.gradients(model)

    images = torch.randn(3, 3, 8, 8, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    vae = small.seeded(diffusers.AutoencoderKL, block_out_channels=(4,), norm_num_groups=2)
    assert_as_on_one_device(program, vae, "fsdp=2")
