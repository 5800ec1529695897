import copy

import peft
import pytest
import torch
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

import shardwise as sw
from tests import models
from tests.training import small


def averaged(model, step):
    optimizer, ema = (
        torch.optim.SGD(model.parameters(), 0.1),
        AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.5)),
    )
    for seed in range(3):
        step(model, small.tagging(seed=seed))
        optimizer.step()
        optimizer.zero_grad()
        ema.update_parameters(model)
    return ema


def plain_step(model, batch):
    small.cross_entropy(model(batch["tokens"]), batch).backward()


def sharded_step(model, batch):
    model.forward_backward(batch, loss_fn=small.cross_entropy)


@pytest.mark.parametrize("mesh", ["dp=2", "fsdp=3", "pp=2,fsdp=2"])
def test_a_moving_average_is_trained_saved_and_loaded_beside_its_model(mesh, tmp_path):
    def train(rank, model):
        model = sw.parallelize(model, sw.make_mesh(mesh), recompute=True)
        ema = averaged(model, sharded_step)
        sw.save(tmp_path, {"model": model, "ema": ema})
        with torch.no_grad():
            return ema(small.tagging()["tokens"])

    model = small.seeded(small.Tagger)
    outputs = sw.simulate(train, (model,), ranks=models.ranks_of(mesh))
    ema = averaged(model, plain_step)
    torch.testing.assert_close(outputs, [ema(small.tagging()["tokens"])] * len(outputs))
    loaded = {"model": small.seeded(small.Tagger), "ema": AveragedModel(small.seeded(small.Tagger))}
    sw.load(tmp_path, {"ema": loaded["ema"]})
    torch.testing.assert_close(loaded["ema"].state_dict(), ema.state_dict())
    sw.load(tmp_path, loaded)
    torch.testing.assert_close(loaded["model"].state_dict(), model.state_dict())


@pytest.mark.parametrize("mesh", ["tp=2", "pp=2"])
def test_a_copy_trains_on_its_own(mesh):
    def train(rank, model):
        model = sw.parallelize(model, sw.make_mesh(mesh))
        with sw.record() as log:
            twin = copy.deepcopy(model)
        assert not log
        return models.train(twin, data), model.full_state_dict()

    model, data = models.build("llama", layers=2), models.batches("llama")[:1]
    results, before = sw.simulate(train, (model,), ranks=2), copy.deepcopy(model.state_dict())
    expected = models.train_plain(model, data), dict(before)
    torch.testing.assert_close(results, [expected] * 2, **models.TOLERANCE)


@pytest.mark.parametrize("mesh", ["fsdp=2", "pp=2"])
@pytest.mark.parametrize("way", ["before", "after", "add_adapter"])
def test_adapters_are_merged_into_what_is_saved(way, mesh, tmp_path):
    def save(rank, model):
        config = peft.LoraConfig(init_lora_weights=False, target_modules=["q_proj"], modules_to_save=["model.norm"])
        model = peft.get_peft_model(model, config) if way == "before" else model
        model = sw.parallelize(model, sw.make_mesh(mesh))
        if way == "add_adapter":
            model.add_adapter(config)
        model = peft.get_peft_model(model, config) if way == "after" else model
        models.train(model, [batch])
        model.save_pretrained(tmp_path, merge_adapters=True, dtype=torch.float32)
        return model.evaluate(batch)

    model, batch = models.build("llama", layers=2), models.batch("llama")
    losses = sw.simulate(save, (model,), ranks=2)
    merged = type(model).from_pretrained(tmp_path)
    assert merged.dtype == torch.float32 and not (tmp_path / "adapter_config.json").exists()
    torch.testing.assert_close(merged(**batch).loss, losses[0].float(), rtol=1e-4, atol=1e-5)


def test_weights_are_saved_in_another_dtype_and_read_from_a_subfolder(tmp_path):
    def there_and_back(rank, model):
        sw.parallelize(model, sw.make_mesh(fsdp=2)).save_pretrained(tmp_path / "text", dtype=torch.bfloat16)
        with torch.device("meta"):
            empty = models.llama(1)
        return sw.parallelize(empty, sw.make_mesh(dp=2), weights=str(tmp_path), subfolder="text").full_state_dict()

    model = models.build("llama", layers=1)
    expected = {name: value.bfloat16().float() for name, value in model.state_dict().items()}
    torch.testing.assert_close(sw.simulate(there_and_back, (model,), ranks=2)[0], expected, rtol=0, atol=0)
    assert type(model).from_pretrained(tmp_path / "text").dtype == torch.bfloat16


@pytest.mark.slow
@pytest.mark.parametrize("merge", [False, True])
def test_diffusers_opens_its_lora(merge, tmp_path):
    from diffusers import WanTransformer3DModel

    def save(rank, model):
        sw.parallelize(model, sw.make_mesh(fsdp=2)).save_pretrained(tmp_path, merge_adapters=merge)

    sizes = {"num_attention_heads": 2, "attention_head_dim": 12, "ffn_dim": 16, "num_layers": 2, "freq_dim": 8}
    base = WanTransformer3DModel(in_channels=4, out_channels=4, text_dim=8, **sizes)
    model, inputs = copy.deepcopy(base), (torch.randn(1, 4, 2, 4, 4), torch.ones(1), torch.randn(1, 3, 8))
    model.add_adapter(peft.LoraConfig(init_lora_weights=False, target_modules=["to_q"]))
    sw.simulate(save, (model,), ranks=2)
    if merge:
        base = WanTransformer3DModel.from_pretrained(tmp_path)
    else:
        base.load_lora_adapter(str(tmp_path), prefix=None, use_safetensors=True)
    torch.testing.assert_close(base(*inputs).sample, model(*inputs).sample, rtol=1e-4, atol=1e-5)
