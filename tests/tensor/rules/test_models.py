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


def windowed_or_biased(name):
    import transformers

    torch.manual_seed(0)
    if name == "bloom":
        return transformers.BloomForCausalLM(
            transformers.BloomConfig(vocab_size=40, hidden_size=16, n_layer=1, n_head=4)
        )
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 4}
    config = transformers.LongformerConfig(vocab_size=40, attention_window=4, max_position_embeddings=20, **sizes)
    return transformers.LongformerForMaskedLM(config)


@pytest.mark.slow
@pytest.mark.filterwarnings("error::shardwise.FallbackWarning")
@pytest.mark.parametrize("mesh", ["dp=3", "tp=2", "dp=2,tp=2"])
@pytest.mark.parametrize("name", ["longformer", "bloom"])
def test_longformer_and_bloom_keep_the_batch_sharded(name, mesh):
    # In float32, since in float64 a padded Longformer has NaN gradients on one device too.
    model, tokens = windowed_or_biased(name).eval(), torch.randint(3, 40, (5, 12))
    batch = {
        "input_ids": tokens,
        "labels": tokens,
        "attention_mask": (torch.arange(12) < torch.arange(8, 13)[:, None]).long(),
    }

    def step(rank, model):
        model = sw.parallelize(model, sw.make_mesh(mesh))
        held = []
        for module in model.modules():
            if type(module).__name__ in ("LongformerSelfAttention", "BloomAttention"):
                module.register_forward_hook(lambda _, args, output: held.append(len(output[0].to_local())))
        loss = model.forward_backward(batch)
        assert held and ("dp" not in mesh or max(held) < len(tokens))
        return loss, {name: whole(parameter.grad) for name, parameter in model.named_parameters()}

    results = sw.simulate(step, (model,), ranks=models.ranks_of(mesh))
    torch.testing.assert_close(results, [loss_and_gradients(model, batch)] * len(results), **models.TOLERANCE)
