"""What blocks give out besides their return values, and key-value caches."""

import pytest
import torch

import shardwise as sw
from tests import models
from tests.training import small
from tests.training.microbatching.oracle import assert_steps_match

BATCHES = [small.tagging(length=3), small.tagging(length=6)]


class Noting(small.Layer):
    penalty = 0

    def forward(self, x, notes=None):
        if notes is not None:
            notes.append(x.sin())
        elif x.shape[1] > 4:
            self.penalty = x.square()
        return super().forward(x)


class ReadsAttributes(small.Tagger):
    def trunk(self, x):
        return super().trunk(x) + self.layers[0].penalty


class PassesAList(small.Tagger):
    def trunk(self, x):
        notes = []
        for layer in self.layers:
            x = layer(x, notes)
        return x + sum(notes) / len(notes)


@pytest.mark.parametrize(("mesh", "schedule"), [("pp=3", "1f1b"), ("pp=2,dp=2", "zbv")])
@pytest.mark.parametrize("kind", [ReadsAttributes, PassesAList])
def test_values_left_in_attributes_and_arguments_are_carried(kind, mesh, schedule):
    assert_steps_match(small.seeded(kind, 4, Noting), BATCHES, mesh, small.cross_entropy, schedule=schedule)


def test_a_hook_may_collect_values_for_the_loss():
    def step(rank, model):
        def loss_fn(output, batch):
            return small.cross_entropy(output, batch) + sum(each.square().mean() for each in features)

        features = []
        model = model if rank is None else sw.parallelize(model, sw.make_mesh(pp=3))
        for layer in model.layers:
            layer.linear.register_forward_hook(lambda module, args, output: features.append(output))
        if rank is None:
            return small.plain_step(model, BATCHES[0], loss_fn)
        return model.forward_backward(BATCHES[0], loss_fn=loss_fn), small.gradients(model)

    model = small.seeded(small.Tagger, 3)
    small.assert_same_step(sw.simulate(step, (model,), ranks=3), step(None, model))


def test_a_write_in_place_that_a_later_stage_reads_is_refused():
    class Adding(small.Layer):
        def forward(self, x, total):
            total += x
            return super().forward(x)

    class Totalling(small.Tagger):
        def trunk(self, x):
            total = torch.zeros_like(x)
            for layer in self.layers:
                x = layer(x, total)
            return x + total

    with pytest.raises(sw.RankError, match="a pipeline cannot follow"):
        assert_steps_match(small.seeded(Totalling, 3, Adding), BATCHES, "pp=2", small.cross_entropy)


def test_hidden_states_and_attentions_reach_the_loss_and_the_caller():
    def loss_fn(output, batch):
        return output.loss + sum(each.square().mean() for each in (*output.hidden_states, *output.attentions))

    model, (batch,) = models.build("llama", layers=3), models.batches("llama", [(5, 8)])
    model.set_attn_implementation("eager")
    batch |= {"output_hidden_states": True, "output_attentions": True}
    assert_steps_match(model, [batch], "pp=3", loss_fn, models.TOLERANCE, inputs=list(batch))
    expected = model(**batch)
    for output in sw.simulate(lambda rank, own: sw.parallelize(own, sw.make_mesh(pp=2))(**batch), (model,), ranks=2):
        torch.testing.assert_close(output.hidden_states, expected.hidden_states)
        torch.testing.assert_close(output.attentions, expected.attentions)


@pytest.mark.parametrize(
    ("mesh", "schedule", "options"),
    [
        ("pp=2", "1f1b", {}),
        pytest.param("pp=2", "zbv", {"num_beams": 2}, marks=pytest.mark.slow),
        pytest.param("pp=3", "1f1b", {"cache_implementation": "static"}, marks=pytest.mark.slow),
        pytest.param("pp=2,dp=2", "1f1b", {}, marks=pytest.mark.slow),
        pytest.param("pp=2,tp=2", "1f1b", {"lora": True}, marks=pytest.mark.slow),
    ],
)
def test_generate_with_a_cache(mesh, schedule, options):
    def generate(rank, model):
        model = model if rank is None else sw.parallelize(model, sw.make_mesh(mesh), schedule=schedule)
        found = model.eval().generate(
            prompt, max_new_tokens=3, do_sample=False, return_dict_in_generate=True, output_logits=True, **options
        )
        return found.sequences, found.logits

    model, prompt = models.build("llama", layers=4), torch.arange(3, 12).view(3, 3)
    if options.pop("lora", False):
        from peft import LoraConfig, get_peft_model

        model = get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False))
    options = options | {"use_cache": True}
    results = sw.simulate(generate, (model,), ranks=models.ranks_of(mesh))
    torch.testing.assert_close(results, [generate(None, model)] * len(results))


def test_each_stage_keeps_its_own_part_of_a_cache():
    @torch.no_grad()
    def decode(rank, model):
        model = model if rank is None else sw.parallelize(model, sw.make_mesh(pp=2), cuts=["model.layers.1"])
        (cache,) = (each for each in model(tokens[:, :3], use_cache=True).values() if hasattr(each, "layers"))
        logits = model(tokens[:, 3:], cache=cache, use_cache=True).logits
        return logits, cache.get_seq_length(), [bool(layer.keys.isfinite().all()) for layer in cache.layers]

    model, tokens = models.build("llama", layers=2), torch.arange(3, 11).view(2, 4)
    first, second = sw.simulate(decode, (model,), ranks=2)
    torch.testing.assert_close([first[:2], second[:2]], [decode(None, model)[:2]] * 2)
    assert (first[2], second[2]) == ([True, False], [False, True])


@pytest.mark.parametrize("mesh", ["pp=2", pytest.param("pp=3,dp=2", marks=pytest.mark.slow)])
def test_a_router_loss_counts_every_stages_routers(mesh):
    from transformers import MixtralConfig, MixtralForCausalLM

    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "num_key_value_heads": 2}
    routing = {"num_local_experts": 3, "output_router_logits": True, "router_aux_loss_coef": 1.0}
    torch.manual_seed(0)
    model = MixtralForCausalLM(MixtralConfig(vocab_size=20, num_hidden_layers=3, **sizes, **routing))
    tokens = torch.randint(20, (6, 5))
    cost = assert_steps_match(
        model, [{"input_ids": tokens, "labels": tokens}], mesh, None, {"atol": 1e-5, "rtol": 1e-4}
    )
    assert not cost.warnings
