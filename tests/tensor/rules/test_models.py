"""Whole models need no fallback: with their batch or length cut, while generating, and as exported graphs."""

import pytest
import torch

import shardwise as sw
from tests import models
from tests.tensor.oracle import grid, whole


def cut(batch, dim):
    mesh = grid(sw.world_size())
    placed = {name: [sw.Shard(dim) if value.ndim == 2 or dim == 0 else sw.Replicate()] for name, value in batch.items()}
    return {name: sw.distribute_tensor(value, mesh, placed[name]) for name, value in batch.items()}


def loss_and_gradients(model, batch):
    loss = model(**batch).loss
    loss.backward()
    return whole(loss), {name: parameter.grad for name, parameter in model.named_parameters()}


@pytest.mark.parametrize("name", models.NAMES)
def test_eager_attention_with_rows_or_length_cut(name):
    model, batch = models.build(name, layers=1, attn_implementation="eager"), models.batch(name, rows=2, length=7)

    def both_cuts(rank, *copies):
        return [loss_and_gradients(each, cut(batch, dim)) for dim, each in enumerate(copies)]

    results = sw.simulate(both_cuts, (model, models.build(name, layers=1, attn_implementation="eager")), ranks=3)
    expected = loss_and_gradients(model, batch)
    torch.testing.assert_close(results, [[expected] * 2] * 3, **models.TOLERANCE)


@pytest.mark.parametrize("options", [{"repetition_penalty": 1.3}, {"num_beams": 2}], ids=["greedy", "beams"])
@pytest.mark.parametrize("name", ["llama", "gpt2", "t5"])
def test_generate_with_rows_cut(name, options):
    model, batch = models.build(name, layers=1).eval(), models.batch(name, rows=3, length=5)
    del batch["labels"]
    options = {"max_new_tokens": 3, "pad_token_id": 0, **options}
    results = sw.simulate(lambda rank, model: whole(model.generate(**cut(batch, 0), **options)), (model,), ranks=2)
    torch.testing.assert_close(results, [model.generate(**batch, **options)] * 2)


class Loss(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, batch):
        return self.model(**batch).loss


@pytest.mark.parametrize("name", ["llama", "t5"])
def test_exported_graph_with_rows_cut(name):
    model, batch = models.build(name, layers=1, use_cache=False), models.batch(name, rows=3, length=5)
    graph = torch.export.export(Loss(model), (batch,)).module(check_guards=False)
    results = sw.simulate(lambda rank: whole(graph(cut(batch, 0))), ranks=2)
    torch.testing.assert_close(results, [model(**batch).loss] * 2, **models.TOLERANCE)
