"""Tiny mixtures of transformers, and a comparison of training on a mesh with one device."""

import copy
import functools
import warnings

import torch
import transformers as hf
from torch import nn

import shardwise as sw
from tests import models

FAMILIES = ("mixtral", "qwen3_moe", "deepseek_v3", "gpt_oss")
# The default kernel of the experts has no float64.
TOLERANCE = {"rtol": 1e-4, "atol": 1e-5}

_SIZES = {"vocab_size": models.VOCABULARY, "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2}
_HEADS = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 4}
_ROUTER = {"num_experts_per_tok": 2, "output_router_logits": True, "router_aux_loss_coef": 0.5}
_LATENT = {"q_lora_rank": 8, "kv_lora_rank": 8, "qk_rope_head_dim": 2, "qk_nope_head_dim": 2, "v_head_dim": 4}


def _config(family, experts):
    if family == "deepseek_v3":
        groups = {"n_routed_experts": experts, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 0}
        return {"num_attention_heads": 4, "num_key_value_heads": 4, "moe_intermediate_size": 24, **_LATENT, **groups}
    if family == "qwen3_moe":
        return {**_HEADS, "num_experts": experts, "moe_intermediate_size": 24}
    return {**_HEADS, "num_local_experts": experts}


@functools.cache
def _built(family, experts, options):
    options = dict(options)
    implementation = options.pop("experts_implementation", None)
    config = hf.AutoConfig.for_model(family, **_SIZES | _ROUTER | _config(family, experts) | options)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model = hf.AutoModelForCausalLM.from_config(config, experts_implementation=implementation)
        for name, parameter in model.named_parameters():
            nn.init.normal_(parameter.data, mean=float("norm" in name), std=0.2)
    return model.train()


def build(family, experts=5, **options):
    return copy.deepcopy(_built(family, experts, tuple(options.items())))


def batches(shapes=models.SHAPES):
    return models.batches("llama", shapes)


def assert_trains_alike(model, mesh, data=None, run=sw.simulate, **options):
    """Any warning fails, so nothing fell back to a gather or to the whole batch."""
    data = data or batches()
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        results = run(models.train_on_mesh, (model, data, mesh, options), ranks=models.ranks_of(mesh))
    expected = models.train_plain(copy.deepcopy(model), data)
    for result in results:
        torch.testing.assert_close(result, expected, **TOLERANCE)
