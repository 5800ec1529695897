import json

import diffusers
import pytest
import torch
import transformers as hf
from safetensors.torch import save_file
from torch import nn

import shardwise as sw
from tests import models


def on_mesh(build, action=lambda model: model.full_state_dict(), **options):
    return sw.simulate(lambda rank: action(sw.parallelize(build(), sw.make_mesh(fsdp=2), **options)), ranks=2)[0]


@pytest.mark.slow
@pytest.mark.parametrize(("old_size", "size"), [("1KB", "1GB"), ("1GB", "1KB")])
def test_diffusers_opens_the_new_weights(old_size, size, tmp_path):
    def vae(seed=1):
        torch.manual_seed(seed)
        return diffusers.AutoencoderKL(block_out_channels=(4,), norm_num_groups=2, scaling_factor=seed)

    vae(0).save_pretrained(tmp_path, max_shard_size=old_size)
    on_mesh(vae, lambda model: model.save_pretrained(tmp_path, max_shard_size=size))
    loaded = diffusers.AutoencoderKL.from_pretrained(tmp_path)
    assert loaded.config.scaling_factor == 1
    torch.testing.assert_close(loaded.state_dict(), vae().state_dict())
    torch.testing.assert_close(on_mesh(lambda: vae(2), weights=tmp_path), dict(vae().state_dict()))


def test_a_meta_model_keeps_the_generation_config_of_its_weights(tmp_path):
    def build():
        with torch.device("meta"):
            model = models.llama(layers=1)
        model.generation_config.max_new_tokens = 9
        return model

    source = models.build("llama", layers=1)
    source.generation_config.eos_token_id = [3, 4]
    source.save_pretrained(tmp_path / "in")
    on_mesh(build, lambda model: model.save_pretrained(tmp_path / "out"), weights=tmp_path / "in")
    config = hf.GenerationConfig.from_pretrained(tmp_path / "out")
    assert (config.eos_token_id, config.max_new_tokens) == ([3, 4], 9)


def linear():
    return nn.Linear(5, 6, bias=False, device="meta")


def test_fp8_weights_get_their_scales(tmp_path):
    weight, scale = torch.arange(30.0).view(6, 5).to(torch.float8_e4m3fn), torch.tensor([[2.0, 3], [5, 7]])
    save_file({"weight": weight, "weight_scale_inv": scale}, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text(json.dumps({"quantization_config": {"weight_block_size": [4, 4]}}))
    expected = weight.float() * torch.kron(scale, torch.ones(4, 4))[:6, :5]
    torch.testing.assert_close(on_mesh(linear, weights=tmp_path), {"weight": expected})


@pytest.mark.parametrize(
    ("dtype", "extra"),
    [(torch.int8, "steps"), *((torch.float8_e4m3fn, name) for name in ("scale", "weight_scale", "weight_scale_inv"))],
)
def test_other_quantized_files_are_refused(dtype, extra, tmp_path):
    save_file({"weight": torch.ones(6, 5).to(dtype), extra: torch.ones(4, 4)}, tmp_path / "model.safetensors")
    with pytest.raises(sw.RankError, match=r"is quantized.*Give weights that are not quantized"):
        on_mesh(linear, weights=tmp_path)
