"""`weights=` gives a meta model what `from_pretrained` would, and `save_pretrained` writes what that opens."""

import json
import warnings
from pathlib import Path

import pytest
import torch
import transformers as hf
from safetensors.torch import load_file, save_file
from torch import nn

import shardwise as sw
from shardwise.training import safetensors_files
from tests import models


def on_meta(kind, *args):
    with torch.device("meta"):
        return kind(*args)


def loaded(model, weights, mesh="fsdp=2", then=lambda model: model.full_state_dict()):
    """What `then` gives for the loaded model on the last rank, and the warnings there."""

    def run(rank, model):
        torch.manual_seed(rank)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            model = sw.parallelize(model, sw.make_mesh(mesh), weights=weights)
        return then(model), " ".join(str(each.message) for each in caught)

    return sw.simulate(run, (model,), ranks=models.ranks_of(mesh))[-1]


def refusal(model, weights):
    def run(rank):
        with pytest.raises(sw.CheckpointError) as caught:
            sw.parallelize(model, sw.make_mesh(fsdp=2), weights=weights)
        return str(caught.value)

    return sw.simulate(run, ranks=2)[0]


def rewrite(folder, change):
    path = folder / "model.safetensors"
    save_file({key: value.clone() for key, value in change(load_file(path)).items()}, path, {"format": "pt"})


def assert_equal(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("name", "mesh"),
    [("llama", "pp=2,fsdp=2"), ("gpt2", "tp=2,fsdp=2"), ("bert", "fsdp=3"), ("vit", "pp=2"), ("t5", "pp=2")],
)
def test_load_train_and_export(tmp_path, name, mesh):
    plain, data = models.build(name).float(), models.batches(name)[:1]
    plain.save_pretrained(tmp_path / "before", max_shard_size="20KB")

    def train_and_export(model):
        result = models.train(model, data)
        model.save_pretrained(tmp_path / "after")
        return result

    result, warned = loaded(on_meta(type(plain), plain.config), tmp_path / "before", mesh, train_and_export)
    assert not warned
    torch.testing.assert_close(result, models.train_plain(plain, data), rtol=1e-4, atol=1e-5)
    assert_equal(dict(type(plain).from_pretrained(tmp_path / "after").state_dict()), result["weights"])
    index = json.loads((tmp_path / "before/model.safetensors.index.json").read_text())
    assert load_file(tmp_path / "after/model.safetensors").keys() == index["weight_map"].keys()


def test_prefixes_legacy_names_and_dtypes(tmp_path):
    models.build("bert").bfloat16().save_pretrained(tmp_path)
    rewrite(tmp_path, lambda old: {key.replace("Norm.weight", "Norm.gamma"): value for key, value in old.items()})
    expected = hf.BertModel.from_pretrained(tmp_path, add_pooling_layer=False, dtype=torch.float32)
    found, warned = loaded(on_meta(hf.BertModel, expected.config, False), tmp_path)
    assert_equal(found, dict(expected.state_dict()))
    assert "no place for cls.predictions" in warned

    plain = models.build("gpt2").float()
    plain.transformer.save_pretrained(tmp_path)
    assert_equal(loaded(on_meta(type(plain), plain.config), tmp_path)[0], dict(plain.state_dict()))


def test_experts_that_are_stored_one_by_one(tmp_path):
    sizes = {"hidden_size": 8, "intermediate_size": 6, "num_attention_heads": 2, "num_key_value_heads": 2}
    plain = hf.MixtralForCausalLM(hf.MixtralConfig(vocab_size=11, num_hidden_layers=1, num_local_experts=11, **sizes))
    plain.save_pretrained(tmp_path)

    def export(model):
        model.save_pretrained(tmp_path / "again")
        return model.full_state_dict()

    assert_equal(loaded(on_meta(type(plain), plain.config), tmp_path, then=export)[0], dict(plain.state_dict()))
    assert_equal(load_file(tmp_path / "again/model.safetensors"), load_file(tmp_path / "model.safetensors"))


def test_a_new_head_is_announced_and_the_same_on_every_mesh(tmp_path):
    plain = models.build("bert")
    plain.save_pretrained(tmp_path)
    model = on_meta(hf.BertForSequenceClassification, plain.config)
    (first, warned), (second, _) = loaded(model, tmp_path, "dp=2"), loaded(model, tmp_path, "fsdp=3")
    assert "classifier.weight" in warned and "untrained" in warned
    assert_equal(first, second)
    assert 0.01 < first["classifier.weight"].std() < 0.03


def test_values_of_the_model_s_own_are_the_first_rank_s(tmp_path):
    plain = models.build("bert")
    plain.save_pretrained(tmp_path)

    def run(rank, model):
        model.classifier = nn.Linear(20, 2)
        nn.init.constant_(model.classifier.weight, rank + 5)
        with pytest.warns(UserWarning):
            return sw.parallelize(model, sw.make_mesh(fsdp=2), weights=tmp_path).classifier.weight.full_tensor()

    found = sw.simulate(run, (on_meta(hf.BertForSequenceClassification, plain.config),), ranks=2)
    assert (found[1] == 5).all()


def test_tied_names_with_different_values_come_apart(tmp_path):
    plain = models.build("llama", tie_word_embeddings=False).float()
    plain.save_pretrained(tmp_path)
    model = on_meta(type(plain), models.build("llama").config)
    found, warned = loaded(model, tmp_path, "pp=2", lambda own: own.save_pretrained(tmp_path) or own.full_state_dict())
    assert "not tied" in warned
    assert_equal(found, dict(plain.state_dict()))
    assert_equal(load_file(tmp_path / "model.safetensors"), found)


def test_lora_on_a_meta_model(tmp_path):
    from peft import LoraConfig, PeftModel, get_peft_model

    plain, batch = models.build("llama").float(), models.batch("llama")
    plain.save_pretrained(tmp_path / "base")
    model = get_peft_model(on_meta(type(plain), plain.config), LoraConfig(r=2, target_modules=["q_proj"]))

    def train_and_export(model):
        before = models.train(model, [batch])["losses"][0]
        model.save_pretrained(tmp_path / "adapter")
        return before, model.forward_backward(batch).item()

    losses, warned = loaded(model, tmp_path / "base", "pp=2,fsdp=2", train_and_export)
    before = plain(**batch).loss.item()
    after = PeftModel.from_pretrained(plain, tmp_path / "adapter")(**batch).loss.item()
    assert not warned and after < before
    torch.testing.assert_close(losses, (before, after), rtol=1e-5, atol=0)


class Table(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.norm = nn.Linear(3, 5), nn.BatchNorm1d(5)
        self.register_buffer("steps", torch.arange(5), persistent=False)


class ResettingTable(Table):
    def reset_parameters(self):
        self.steps = torch.arange(5)


def test_a_model_that_is_not_transformers(tmp_path):
    plain = Table()
    sw.simulate(lambda _, own: sw.parallelize(own, sw.make_mesh(fsdp=2)).save_pretrained(tmp_path), (plain,), ranks=2)
    found, _ = loaded(on_meta(ResettingTable), tmp_path, then=lambda model: (model.full_state_dict(), model.steps))
    assert_equal(found, (dict(plain.state_dict()), plain.steps))
    assert "steps is on the meta device" in refusal(on_meta(Table), tmp_path)


def test_mistakes(tmp_path):
    plain = models.build("llama")
    model = on_meta(type(plain), plain.config)
    assert "There is no model folder" in refusal(model, tmp_path / "nowhere")
    assert "has no model.safetensors" in refusal(model, tmp_path)
    (tmp_path / "model.safetensors.index.json").write_text('{"weight_map": {"a": "../model.safetensors"}}')
    assert "leaves its folder" in refusal(model, tmp_path)
    models.build("llama", intermediate_size=24).save_pretrained(tmp_path)
    assert "gate_proj.weight has shape [24, 36]" in refusal(model, tmp_path)
    models.build("llama", layers=3).save_pretrained(tmp_path)
    assert "lacks model.layers.3.self_attn.q_proj.weight" in refusal(model, tmp_path)
    path = tmp_path / "model.safetensors"
    path.write_bytes(path.read_bytes()[:-1])
    assert "is damaged" in refusal(model, tmp_path)


def test_each_element_is_read_once_and_the_file_is_let_go(tmp_path, monkeypatch):
    plain, read, read_into = models.build("llama"), [], safetensors_files.Stored.read_into
    plain.save_pretrained(tmp_path)
    monkeypatch.setattr(
        safetensors_files.Stored, "read_into", lambda *args: read.append(args[1].numel()) or read_into(*args)
    )
    maps = Path("/proc/self/maps")
    mapped, _ = loaded(
        on_meta(type(plain), plain.config), tmp_path, "fsdp=3", lambda _: maps.exists() and maps.read_text()
    )
    assert sum(read) == plain.num_parameters()
    assert str(tmp_path) not in str(mapped)


@pytest.mark.parametrize("read_bytes", [8, 100, 1000])
def test_any_box_in_reads_of_any_size(tmp_path, monkeypatch, read_bytes):
    monkeypatch.setattr(safetensors_files, "_READ_BYTES", read_bytes)
    whole = torch.arange(5 * 4 * 3.0).view(5, 4, 3)
    save_file({"whole": whole}, tmp_path / "file")
    stored = safetensors_files.list_tensors(tmp_path / "file")["whole"]
    assert_equal(stored.read(), whole)
    box, out = (slice(1, 5), slice(2, 4), slice(1, 2)), torch.empty(4, 2, 1, dtype=torch.float64)
    stored.read_into(out, box)
    assert_equal(out, whole[box].double())


def test_exporting_again_leaves_no_stale_weights_and_fails_on_all_ranks(tmp_path):
    def run(rank):
        model = sw.parallelize(models.build("llama"), sw.make_mesh(pp=2, fsdp=2))
        model.save_pretrained(tmp_path)
        model.save_pretrained(tmp_path, max_shard_size="100KB")
        with pytest.raises(sw.CheckpointError, match="Cannot save the model"):
            model.save_pretrained(tmp_path / "config.json")

    sw.simulate(run, ranks=4)
    assert not (tmp_path / "model.safetensors").exists()
    assert_equal(hf.AutoModelForCausalLM.from_pretrained(tmp_path).state_dict(), models.build("llama").state_dict())


def test_a_hub_name():
    name = "distilbert/distilgpt2"
    try:
        expected = hf.AutoModelForCausalLM.from_pretrained(name).transformer.h[5].attn.c_attn.weight
    except OSError:
        pytest.skip("The Hugging Face hub cannot be reached.")
    model = on_meta(hf.AutoModelForCausalLM.from_config, hf.AutoConfig.from_pretrained(name))
    found, warned = loaded(model, name, then=lambda model: model.transformer.h[5].attn.c_attn.weight.full_tensor())
    assert not warned
    assert_equal(found, expected)
