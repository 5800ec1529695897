"""Plans from data flow. No layer here has a name that tells what it does."""

import copy
import threading

import pytest
import torch
import transformers as hf
from torch import nn
from torch.nn import functional

import shardwise as sw
from shardwise.training.tensor_parallel.plan import tensor_plan
from tests.tensor.oracle import values

WIDTH, HEADS = 12, 3


def outermost(fused):
    return fused.unflatten(-1, (3, HEADS, -1)).unbind(2)


def within_heads(fused):
    return fused.unflatten(-1, (HEADS, 3, -1)).unbind(3)


def interleaved(fused):
    return fused.unflatten(-1, (HEADS, -1, 3)).unbind(4)


def chunked_backwards(fused):
    return [part.unflatten(-1, (HEADS, -1)) for part in reversed(fused.chunk(3, -1))]


class Layer(nn.Module):
    def __init__(self, split=outermost, written_out=False):
        super().__init__()
        self.split, self.written_out = split, written_out
        self.d, self.c = nn.Linear(10, WIDTH), nn.Linear(WIDTH, 20)
        self.b, self.a = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, 3 * WIDTH)

    def forward(self, x):
        q, k, v = (each.transpose(1, 2) for each in self.split(self.a(x)))
        mixed = (q @ k.mT).softmax(-1) @ v if self.written_out else functional.scaled_dot_product_attention(q, k, v)
        x = functional.layer_norm(x + self.b(mixed.transpose(1, 2).flatten(2)), (WIDTH,))
        gate, up = self.c(x).chunk(2, -1)
        return x + self.d(gate.sigmoid() * up)


def forward_calls(model, x, ranks=2):
    """What a forward sends, once the output and the gradients have been checked against one device."""
    model = model.double()
    plain = copy.deepcopy(model)
    (expected := plain(x)).square().sum().backward()

    def run(rank, model):
        model = sw.parallelize(model, sw.make_mesh(tp=ranks))
        with sw.record() as calls:
            output = model(x)
            loss = output.square().sum()
        loss.backward()
        torch.testing.assert_close(output.full_tensor(), expected)
        for found, wanted in zip(model.parameters(), plain.parameters(), strict=True):
            torch.testing.assert_close(found.grad.full_tensor(), wanted.grad)
        return [call.op for call in calls[1:]]  # the first compares the ranks' inputs

    return sw.simulate(run, (model,), ranks=ranks)[0]


@pytest.mark.parametrize("written_out", [False, True])
@pytest.mark.parametrize("split", [outermost, within_heads, interleaved, chunked_backwards])
def test_fused_parts_in_any_order_need_two_all_reduces(split, written_out):
    model = Layer(split, written_out)
    assert tensor_plan(model, 2, None).keys() == {"a.weight", "a.bias", "b.weight", "c.weight", "c.bias", "d.weight"}
    assert forward_calls(model, values(2, 5, WIDTH), 2 + written_out) == ["all_reduce"] * 2


@pytest.mark.parametrize("batch_first", [False, True])
def test_pytorchs_own_attention(batch_first):
    layer = nn.TransformerEncoderLayer(WIDTH, HEADS, 20, dropout=0, batch_first=batch_first)
    model = nn.Sequential(layer, copy.deepcopy(layer))
    assert tensor_plan(model, 2, None)["1.self_attn.in_proj_weight"] == sw.Shard(0, (2, 1), blocks=3, unit=4)
    assert forward_calls(model, values(2, 5, WIDTH)) == ["all_reduce"] * 4


def test_cross_attention_slices_one_weight():
    plan = tensor_plan(nn.TransformerDecoderLayer(WIDTH, HEADS, 20), 2, None)
    assert plan["multihead_attn.in_proj_weight"] == sw.Shard(0, (2, 1), blocks=3, unit=4)
    assert plan["multihead_attn.out_proj.weight"] == sw.Shard(1, (2, 1), unit=4)


def test_convolutions_pair_up_too():
    model = nn.Sequential(nn.Conv2d(3, 6, 3), nn.GroupNorm(3, 6), nn.ReLU(), nn.Conv2d(6, 2, 3))
    assert tensor_plan(model, 2, None)["0.weight"] == sw.Shard(0, (2, 1), unit=2)
    assert forward_calls(model, values(2, 3, 6, 6)) == ["all_reduce"]


@pytest.mark.slow
def test_latent_attention_of_a_full_size_model_without_weights():
    with torch.device("meta"):
        model = hf.DeepseekV3ForCausalLM(hf.DeepseekV3Config(num_hidden_layers=5))
    plan = tensor_plan(model, 8, None)
    attention = {name.split(".")[-2]: shard for name, shard in plan.items() if "4.self_attn" in name}
    assert attention == {
        "q_b_proj": sw.Shard(0, [16] * 8, unit=192),
        "kv_b_proj": sw.Shard(0, [16] * 8, unit=256),
        "o_proj": sw.Shard(1, [16] * 8, unit=128),
    }
    assert plan["model.layers.4.mlp.shared_experts.down_proj.weight"] == sw.Shard(1)
    assert "model.layers.4.mlp.gate.weight" not in plan


def test_with_fewer_key_heads_than_ranks_query_heads_are_shared_out_singly():
    with torch.device("meta"):
        model = hf.LlamaForCausalLM(hf.LlamaConfig(num_hidden_layers=1, num_key_value_heads=2))
    plan = tensor_plan(model, 4, None)
    assert plan["model.layers.0.self_attn.q_proj.weight"] == sw.Shard(0, [8] * 4, unit=128)
    assert "model.layers.0.self_attn.k_proj.weight" not in plan


class Picky(Layer):
    def forward(self, x, *, mode):
        assert mode == "only this"
        return super().forward(x)


def test_a_sample_serves_where_inputs_cannot_be_guessed():
    sample = {"x": torch.ones(1, 2, WIDTH), "mode": "only this"}
    assert tensor_plan(Picky(), 2, None, sample) == tensor_plan(Layer(), 2, None)


def test_shapes_alone_give_a_plan_to_a_model_that_cannot_be_run():
    model = nn.Sequential(nn.Linear(4, 12), nn.GLU(), nn.Linear(6, 4))
    model.lock = threading.Lock()
    halves = sw.Shard(0, blocks=2)
    assert tensor_plan(model, 2, None) == {"0.weight": halves, "0.bias": halves, "2.weight": sw.Shard(1)}


def test_planning_runs_one_block_of_a_kind_and_leaves_no_trace():
    runs, hooked = [], []

    def split(fused):
        runs.append(torch.rand(()))
        return outermost(fused)

    tensor_plan(Layer(split), 2, None)
    alone = len(runs)
    model = nn.Sequential(*(Layer(split) for _ in range(5)))
    model[0].a.register_forward_hook(lambda *_: hooked.append(True))
    state = torch.get_rng_state()
    with torch.inference_mode():
        plan = tensor_plan(model, 2, None)
    assert plan["4.a.weight"] == plan["0.a.weight"] == sw.Shard(0, (2, 1), blocks=3, unit=4)
    assert (len(runs), hooked, model.training) == (2 * alone, [], True)
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize("ranks", [2, 3])
def test_features_of_unequal_widths_stay_spread_through_cat_and_split(ranks):
    narrow, wide = values(2, 5), values(2, 10) + 1

    def run(rank):
        mesh = sw.make_mesh(tp=ranks)
        parts = [sw.distribute_tensor(each, mesh, [sw.Shard(1)]).requires_grad_() for each in (narrow, wide)]
        joined = torch.cat(parts, -1)
        torch.testing.assert_close(joined.full_tensor(), torch.cat([narrow, wide], -1))
        joined.square().sum().backward()
        torch.testing.assert_close([each.grad.full_tensor() for each in parts], [2 * narrow, 2 * wide])
        return min(each.to_local().shape[1] for each in joined.split([5, 10], -1))

    assert all(sw.simulate(run, ranks=ranks))
