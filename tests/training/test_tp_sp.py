import copy

import peft
import pytest
import torch
import transformers as hf
from torch import nn
from torch.nn import functional

import shardwise as sw
from shardwise.training.batch import sequence_dims
from shardwise.training.tensor_parallel.plan import tensor_plan
from tests import models
from tests.tensor.oracle import values

SMALL = {"layers": 2}
ONE_STEP = ((3, 7),)


def assert_trains_alike(model, batches, mesh, **options):
    results = sw.simulate(models.train_on_mesh, (model, batches, mesh, options), ranks=models.ranks_of(mesh))
    torch.testing.assert_close(results[-1], models.train_plain(model, batches), **models.TOLERANCE)


def calls_of_a_step(model, batch, mesh, **options):
    """The calls of the forward and of the backward."""

    def run(rank, model):
        model = sw.parallelize(model, sw.make_mesh(mesh), **options)
        with sw.record() as forward:
            loss = model(**batch).loss
        with sw.record() as backward:
            loss.backward()
        return forward, backward

    return sw.simulate(run, (model,), ranks=models.ranks_of(mesh))[0]


@pytest.mark.parametrize("mesh", ["tp=2", "sp=2", "sp=4", "tp=2,sp=2"])
@pytest.mark.parametrize("name", models.NAMES)
def test_the_named_models_match_one_device(name, mesh):
    models.assert_matches_one_device(name, mesh, config=SMALL)


@pytest.mark.parametrize(("name", "mesh"), [("llama", "tp=4"), ("t5", "tp=4"), ("llama", "dp=2,sp=2,tp=2")])
def test_more_ranks_than_heads(name, mesh):
    models.assert_matches_one_device(name, mesh, config={"layers": 1}, shapes=ONE_STEP)


@pytest.mark.parametrize("mesh", ["tp=4", "sp=3", "tp=2,sp=2"])
def test_unpadded_batches_whose_key_heads_are_not_repeated(mesh):
    tokens = torch.randint(models.VOCABULARY, (2, 7), generator=torch.Generator().manual_seed(0))
    assert_trains_alike(models.build("llama", **SMALL), [{"input_ids": tokens, "labels": tokens}], mesh)


@pytest.mark.parametrize("method", ["ulysses", "ring"])
def test_packed_documents_attend_to_themselves_alone(method):
    model = models.build("llama", use_cache=False, **SMALL)
    tokens, positions = torch.arange(1, 9)[None], torch.tensor([[0, 1, 2, 0, 1, 2, 3, 4]])
    alone = torch.cat([model(part).logits for part in tokens.split([3, 5], 1)], 1)

    def run(rank, model):
        model = sw.parallelize(model, sw.make_mesh(sp=2), attention=method)
        return model(tokens, position_ids=positions).logits.full_tensor()

    torch.testing.assert_close(sw.simulate(run, (model,), ranks=2)[0], alone, **models.TOLERANCE)


def test_dropout_is_the_same_on_every_mesh():
    model, data = models.build("gpt2", dropout=0.2, **SMALL), models.batches("gpt2", ONE_STEP)

    def trained(mesh, **options):
        torch.manual_seed(0)
        return sw.simulate(models.train_on_mesh, (model, data, mesh, options), ranks=models.ranks_of(mesh))[0]

    expected = trained("dp=1")
    torch.testing.assert_close(trained("tp=2,sp=2"), expected, **models.TOLERANCE)
    torch.testing.assert_close(trained("sp=2", attention="ring", microbatches=2), expected, **models.TOLERANCE)


@pytest.mark.parametrize("name", ["llama", "gpt2", "bert", "vit"])
def test_a_block_on_tp_costs_two_all_reduces_each_way(name):
    batch = models.batch(name, 3, 5)
    steps = [calls_of_a_step(models.build(name, layers=layers), batch, "tp=2") for layers in (1, 2)]
    activations = 3 * 5 * models.build(name).config.hidden_size * 8
    for shallow, deep in zip(*steps, strict=True):
        assert len(deep) == len(shallow) + 2
        assert {call.op for call in deep} == {"all_reduce"}  # so the logits are never gathered
        sizes = [[call.nbytes for call in log].count(activations) for log in (shallow, deep)]
        assert sizes[1] == sizes[0] + 2


@pytest.mark.parametrize("name", ["llama", "gpt2", "bert"])
def test_on_sp_activations_stay_cut_and_only_attention_moves_them(name):
    batch, shapes = models.batch(name, 2, 12), []
    model = models.build(name, **SMALL)
    for module in model.modules():
        if isinstance(module, nn.Linear | nn.LayerNorm):
            module.register_forward_hook(lambda _, __, output: shapes.append(output.to_local().shape[:2]))
    forward, _ = calls_of_a_step(model, batch, "sp=2", attention="ulysses")
    assert set(shapes) == {(2, 6)}
    assert {call.op for call in forward if call.nbytes > batch["labels"].nbytes} == {"all_to_all"}


def test_a_backward_of_the_users_recomputes_by_the_same_method():
    model = models.build("llama", use_cache=False, **SMALL)
    forward, backward = calls_of_a_step(model, models.batch("llama"), "sp=2", attention="ring", recompute=True)
    assert len(backward) > len(forward)


@pytest.mark.parametrize(("name", "mesh"), [("llama", "tp=2"), ("gpt2", "tp=2"), ("t5", "tp=2"), ("llama", "sp=2")])
@pytest.mark.parametrize("beams", [1, 2])
def test_generate(name, mesh, beams):
    model, batch = models.build(name, **SMALL).eval(), models.batch(name, 2, 5)
    prompt = {key: batch[key].flip(1) for key in ("input_ids", "attention_mask")}
    options = {"max_new_tokens": 4, "do_sample": False, "num_beams": beams, "pad_token_id": 0, **prompt}
    results = sw.simulate(lambda _, own: sw.parallelize(own, sw.make_mesh(mesh)).generate(**options), (model,), ranks=2)
    assert torch.equal(results[1], model.generate(**options))


def test_ranks_that_are_seeded_differently_sample_as_the_first_does():
    def sampled(seed, model):
        torch.manual_seed(seed)
        return model.generate(torch.tensor([[5, 6]]), do_sample=True, max_new_tokens=4), torch.rand(())

    model = models.build("llama", layers=1).eval()
    results = sw.simulate(
        lambda rank, own: sampled(rank % 2, sw.parallelize(own, sw.make_mesh(tp=3))), (model,), ranks=3
    )
    tokens, next_number = sampled(0, model)
    untouched = torch.rand((), generator=torch.Generator().manual_seed(1))
    torch.testing.assert_close(results, [(tokens, next_number), (tokens, untouched), (tokens, next_number)])


def test_cuts_fall_on_head_boundaries_and_a_tie_survives():
    def run(rank, llama, gpt2):
        llama, gpt2 = (sw.parallelize(each, sw.make_mesh(tp=2)) for each in (llama, gpt2))
        assert llama.lm_head.weight is llama.model.embed_tokens.weight
        attention = llama.model.layers[0].self_attn
        layers = attention.q_proj, attention.k_proj, attention.o_proj, llama.lm_head, gpt2.transformer.h[0].attn.c_attn
        return [list(each.weight.to_local().shape) for each in layers]

    assert sw.simulate(run, (models.build("llama", **SMALL), models.build("gpt2", **SMALL)), ranks=2) == [
        [[24, 36], [8, 36], [36, 24], [27, 36], [20, 36]],
        [[12, 36], [4, 36], [36, 12], [26, 36], [20, 24]],
    ]


@pytest.mark.parametrize("kind", ["qwen3", "phi3", "gpt_neox", "olmo2", "gemma2"])
def test_every_matrix_of_other_models_is_sharded(kind):
    sizes = {"hidden_size": 24, "intermediate_size": 22, "num_attention_heads": 6, "num_key_value_heads": 3}
    config = hf.AutoConfig.for_model(
        kind, vocab_size=models.VOCABULARY, num_hidden_layers=1, pad_token_id=0, bos_token_id=0, eos_token_id=0, **sizes
    )
    torch.manual_seed(0)
    model = hf.AutoModelForCausalLM.from_config(config, attn_implementation="eager" if kind == "gemma2" else "sdpa")
    matrices = {name for name, parameter in model.named_parameters() if parameter.ndim == 2}
    assert matrices <= tensor_plan(model, 2, None).keys()
    assert_trains_alike(model.double(), models.batches("llama", ONE_STEP), "tp=2")


def test_lora_matrices_are_sharded_on_the_side_that_their_layer_is():
    config = peft.LoraConfig(r=2, target_modules=["q_proj", "o_proj"], init_lora_weights=False)
    model = peft.get_peft_model(models.build("llama", **SMALL), config)
    plan = tensor_plan(model, 2, None)
    assert sum("base_layer" in name for name in plan) == 4
    adapters = {name.partition("self_attn.")[2]: shard for name, shard in plan.items() if "lora" in name}
    assert adapters == {
        "q_proj.lora_B.default.weight": sw.Shard(0, (2, 1), unit=12),
        "o_proj.lora_A.default.weight": sw.Shard(1, (2, 1), unit=12),
    }
    assert_trains_alike(model, models.batches("llama", ONE_STEP), "tp=2")


def test_a_users_plan_overrides_the_automatic_one():
    plan = {"*.mlp.*": sw.Replicate(), "*.0.mlp.up_proj.weight": sw.Shard(1), "lm_head.weight": sw.Shard(1)}
    found = tensor_plan(models.build("llama", **SMALL), 2, plan)
    assert [name for name in found if "mlp" in name] == ["model.layers.0.mlp.up_proj.weight"]
    assert found["model.embed_tokens.weight"] == sw.Shard(1)
    models.assert_matches_one_device("llama", "tp=2", config=SMALL, shapes=ONE_STEP, plan=plan)


@pytest.mark.parametrize(
    ("plan", "error", "message"),
    [
        (None, ValueError, "nothing to shard"),
        ({"0.wieght": sw.Shard(0)}, ValueError, r"matches no parameter.*0\.weight"),
        ({"0.weight": sw.Partial()}, TypeError, "sw.Shard"),
        ({"0.bias": sw.Shard(1)}, ValueError, r"does not fit 0\.bias"),
    ],
)
def test_a_plan_that_cannot_work_is_refused_at_set_up(plan, error, message):
    def run(rank):
        with pytest.raises(error, match=message):
            sw.parallelize(nn.Sequential(nn.Linear(2, 2)), sw.make_mesh(tp=2), plan=plan)

    sw.simulate(run, ranks=2)


class Frames(nn.Module):
    def __init__(self):
        super().__init__()
        self.mix = nn.Linear(4, 4).double()

    def forward(self, video):
        tokens = self.mix(video)
        return hf.utils.ModelOutput(loss=(functional.scaled_dot_product_attention(*[tokens] * 3) - video).pow(2).mean())


def test_seq_dims_names_the_length_of_other_inputs():
    model, batch = Frames(), {"video": values(2, 3, 5, 4)}
    forward, _ = calls_of_a_step(model, batch, "sp=2", seq_dims={"video": -2})
    assert "all_to_all" in {call.op for call in forward}
    assert_trains_alike(copy.deepcopy(model), [batch], "sp=2", seq_dims={"video": 2})


@pytest.mark.parametrize("dim", [2, 3])
def test_a_patch_embedding_leaves_the_tokens_of_one_image_cut(dim):
    model, batch = models.build("vit", layers=1), models.batch("vit", 1)
    forward, _ = calls_of_a_step(model, batch, "sp=2", seq_dims={"pixel_values": dim})
    assert {call.op for call in forward} == {"all_to_all", "all_reduce"}
    assert_trains_alike(model, [batch], "sp=2", seq_dims={"pixel_values": dim})


def test_which_inputs_sp_cuts():
    tokens, video = torch.ones(2, 5).long(), torch.ones(2, 3, 5)
    batch = {"input_ids": tokens, "attention_mask": tokens, "position_ids": tokens, "targets": tokens, "video": video}
    assert sequence_dims(batch, None) == {"input_ids": 1, "targets": 1}
    assert sequence_dims(batch, {"video": 2}) == {"input_ids": 1, "video": 2}
    assert sequence_dims(batch, {"video": 2, "input_ids": None}) == {"video": 2}
    with pytest.warns(UserWarning, match="seq_dims"):
        sequence_dims({"video": video}, None)
    for wrong in ({"video": 3}, {"video": 0}, {"vidoe": 2}):
        with pytest.raises(ValueError, match="seq_dims"):
            sequence_dims(batch, wrong)
