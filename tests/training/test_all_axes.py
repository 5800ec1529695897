"""Axes in combination train as one device does, on real processes and at 32 simulated ranks."""

import copy

import pytest
import torch
from transformers import GPT2LMHeadModel, LlamaForCausalLM  # noqa: F401  (launch then imports them once for all ranks)

import shardwise as sw
from tests import models

NAMES = ("llama", "gpt2")


def train_and_reload(rank, plains, meshes, folder):
    """Every case runs in one job, since starting one costs seconds. Each ends by loading what the first mesh saved."""
    results = {}
    for name, plain in plains.items():
        for mesh in meshes:
            model = sw.parallelize(copy.deepcopy(plain), sw.make_mesh(mesh))
            results[name, mesh] = models.train(model, models.batches(name))
            if mesh == meshes[0]:
                sw.save(folder, model)
            with torch.no_grad():
                next(model.parameters()).zero_()
            sw.load(folder, model)
            torch.testing.assert_close(model.full_state_dict(), results[name, meshes[0]]["weights"], rtol=0, atol=0)
    return results


@pytest.mark.parametrize("meshes", [["fsdp=3"], ["dp=2,fsdp=2", "pp=2,fsdp=2"], ["pp=2,fsdp=2,tp=2"]], ids=str)
def test_on_processes(tmp_path, monkeypatch, meshes):
    if meshes == ["fsdp=3"]:
        monkeypatch.setenv("SHARDWISE_TRANSPORT", "gloo")  # which overlaps, so blocks are fetched ahead
    plains = {name: models.build(name) for name in NAMES}
    results = sw.launch(train_and_reload, (plains, meshes, tmp_path), ranks=models.ranks_of(meshes[0]), timeout=200)
    for name, plain in plains.items():
        expected = models.train_plain(plain, models.batches(name))
        for result in results:
            torch.testing.assert_close(
                [result[name, mesh] for mesh in meshes], [expected] * len(meshes), **models.TOLERANCE
            )


@pytest.mark.parametrize("name", NAMES)
def test_all_five_axes(name):
    models.assert_matches_one_device(name, "dp=2,fsdp=2,tp=2,sp=2,pp=2", config={"layers": 2}, microbatches=2)
