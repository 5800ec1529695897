import dataclasses

import pytest
import torch

import shardwise as sw
from shardwise.training.plan import Options, make_plan
from tests import models
from tests.training import small


def test_a_plan_needs_no_world_and_no_weights():
    sizes, options = {"pp": 2, "fsdp": 4, "tp": 2}, Options(recompute=True, compute_dtype=torch.bfloat16)
    model = models.build("llama")
    plan = make_plan(model, sizes, options)
    with torch.device("meta"):
        weightless = models.llama().double()
    assert plan == make_plan(weightless, sizes, options)
    assert plan.stage_axes == {"tp": 2, "fsdp": 4}
    assert set(plan.split.stage_of.values()) == {0, 1}
    assert plan.split.holders["model.embed_tokens.weight"][0] == 0
    assert plan.split.holders["model.norm.weight"] == (1,)
    assert plan.placements["model.layers.0.mlp.down_proj.weight"] == (sw.Shard(1), sw.Shard(0))
    assert plan.wrappers["model.layers.0"] == ("gather", "recompute")
    assert plan.wrappers["model.layers.0.mlp.up_proj"] == ("cast",)
    assert plan.wrappers["lm_head"] == ("gather", "cast")


def test_a_plan_is_frozen_and_leaves_the_model_alone():
    model = small.seeded(small.Tagger)
    before = [dict(vars(module)) for module in model.modules()], [id(each) for each in model.parameters()]
    plan = make_plan(model, {"pp": 2, "dp": 2}, Options())
    assert before == ([dict(vars(module)) for module in model.modules()], [id(each) for each in model.parameters()])
    assert not plan.wrappers
    with pytest.raises(dataclasses.FrozenInstanceError):
        plan.attention = "ring"
    with pytest.raises(TypeError):
        plan.split.stage_of["layers.0"] = 1
