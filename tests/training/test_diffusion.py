import copy

import diffusers
import pytest
import torch

import shardwise as sw
from tests.training import diffusion_models
from tests.training.diffusion_models import loss_fn

QUICK = {("wan", "sp=3"), ("flux", "tp=2"), ("flux", "sp=3")}
CASES = [
    pytest.param(name, mesh, marks=() if (name, mesh) in QUICK else pytest.mark.slow)
    for name in diffusion_models.MODELS
    for mesh in ("dp=2", "fsdp=2", "tp=2", "sp=3", "pp=2")
]


@pytest.mark.parametrize(("name", "mesh"), CASES)
def test_diffusion_transformers_share_their_work_unaided(name, mesh):
    report = sw.check(*diffusion_models.build(name), mesh, loss_fn=loss_fn, tolerance=1e-5)
    assert report.ok and not report.fallbacks and max(report.work) < 0.6, report


def tokens_in_last_block(name, ranks, seq_dims=None, **options):
    model, batch = diffusion_models.build(name, **options)
    expected = model(**batch).sample

    def run(rank, model):
        model, counts = sw.parallelize(model, sw.make_mesh(sp=ranks), seq_dims=seq_dims), []
        layer = model.blocks[-1].ffn if name == "wan" else model.single_transformer_blocks[-1].proj_mlp
        layer.register_forward_pre_hook(lambda _, args: counts.append(args[0].to_local().shape[1]))
        torch.testing.assert_close(model(**batch).sample.full_tensor(), expected, rtol=1e-5, atol=1e-5)
        return counts[0]

    return sw.simulate(run, (model,), ranks=ranks)


@pytest.mark.parametrize("seq_dims", [None, {"hidden_states": 2}])
@pytest.mark.parametrize("frames", [1, 5])
def test_tokens_are_shared_evenly_whatever_the_number_of_frames(frames, seq_dims):
    assert tokens_in_last_block("wan", 4, seq_dims, frames=frames) == [3 * frames] * 4


def test_text_and_image_tokens_are_shared_as_one_sequence():
    assert tokens_in_last_block("flux", 4) == [10] * 4


def test_seq_dims_of_none_keeps_the_tokens_whole():
    with pytest.warns(UserWarning, match="no sequence"):
        assert tokens_in_last_block("wan", 2, {"hidden_states": None}) == [36, 36]


def test_a_block_that_writes_to_its_tokens_writes_to_the_callers():
    class Doubling(torch.nn.Linear):
        def forward(self, x):
            return super().forward(x.mul_(2))

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.blocks = torch.nn.ModuleList([Doubling(4, 4), Doubling(4, 4)])

        def forward(self, x):
            x = x + 1
            return self.blocks[1](self.blocks[0](x)) + x

    batch = {"x": torch.randn(2, 6, 4)}
    report = sw.check(Model(), batch, "sp=2", loss_fn=lambda output, _: output.square().mean())
    assert report.ok and max(report.work) == 0.5, report


@pytest.mark.parametrize(
    "mesh", ["sp=2", *(pytest.param(f"{axis}=2", marks=pytest.mark.slow) for axis in ("dp", "fsdp", "tp", "pp"))]
)
def test_a_stock_pipeline_samples(mesh):
    transformer = diffusion_models.build("wan")[0].float().eval()
    statistics = {"latents_mean": [0.0] * 4, "latents_std": [1.0] * 4}
    vae = diffusers.AutoencoderKLWan(base_dim=3, z_dim=4, dim_mult=[1] * 4, num_res_blocks=1, **statistics)
    prompt, negative = torch.randn(2, 1, 5, 10)

    def sampled(transformer):
        scheduler = diffusers.FlowMatchEulerDiscreteScheduler()
        parts = {"transformer": transformer, "vae": copy.deepcopy(vae), "scheduler": scheduler}
        pipeline = diffusers.WanPipeline(tokenizer=None, text_encoder=None, **parts)
        pipeline.set_progress_bar_config(disable=True)
        sizes = {"height": 32, "width": 32, "num_frames": 5, "num_inference_steps": 2, "output_type": "np"}
        generator = torch.Generator().manual_seed(0)
        return pipeline(prompt_embeds=prompt, negative_prompt_embeds=negative, generator=generator, **sizes).frames

    results = sw.simulate(lambda _, own: sampled(sw.parallelize(own, sw.make_mesh(mesh))), (transformer,), ranks=2)
    torch.testing.assert_close(results, [sampled(transformer)] * 2, rtol=1e-4, atol=1e-4)
