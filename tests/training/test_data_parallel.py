import copy
import gc
import weakref

import pytest
import torch
import transformers
from torch import nn

import shardwise as sw
from tests import models
from tests.training import small
from tests.training.small import assert_step_matches, mlp, regression, seeded, squared_error


@pytest.mark.parametrize("ranks", [2, 3])
@pytest.mark.parametrize("name", ["llama", "gpt2"])
def test_matches_one_device(name, ranks):
    models.assert_matches_one_device(name, f"dp={ranks}")


@pytest.mark.parametrize("name", models.NAMES)
def test_microbatches_match_one_device(name):
    models.assert_matches_one_device(name, "dp=2", microbatches=3)


def test_a_step_reduces_gradients_once_and_gathers_nothing():
    def step(rank, model):
        model = sw.parallelize(model, sw.make_mesh(dp=2), microbatches=3)
        with sw.record() as log:
            model.forward_backward(models.batch("llama"))
        return log

    model = models.build("llama")
    for log in sw.simulate(step, (model,), ranks=2):
        assert {event.op for event in log} == {"all_reduce"}
        assert [event.nbytes for event in log if event.nbytes > 64] == [sum(p.nbytes for p in model.parameters())]


@pytest.mark.parametrize("mesh", ["dp=2", "pp=2"])
def test_ranks_that_were_seeded_differently_start_from_the_first(mesh):
    def start(rank):
        torch.manual_seed(rank)
        model = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3))
        model.register_buffer("noise", torch.randn(2))
        before = copy.deepcopy(model.state_dict())
        model = sw.parallelize(model, sw.make_mesh(mesh))
        return before, model.full_state_dict(), model.noise

    results = sw.simulate(start, ranks=2)
    for _, after, noise in results:
        torch.testing.assert_close(after, dict(results[0][0]), rtol=0, atol=0)
        assert torch.equal(noise, results[0][0]["noise"])


def test_the_ordinary_loop_works():
    def loop(rank, model):
        return models.train_plain(sw.parallelize(model, sw.make_mesh(dp=3)), data) | {
            "weights": model.full_state_dict()
        }

    model, data = models.build("gpt2"), models.batches("gpt2")
    results = sw.simulate(loop, (model,), ranks=3)
    torch.testing.assert_close(results, [models.train_plain(model, data)] * 3, **models.TOLERANCE)


def test_an_input_gets_its_gradient_in_the_ordinary_loop():
    def gradient(rank, model, mesh):
        x = small.regression()["input"].requires_grad_()
        (sw.parallelize(model, sw.make_mesh(mesh)) if mesh else model)(x).square().mean().backward()
        return x.grad

    model = small.seeded(small.mlp)
    torch.testing.assert_close(sw.simulate(gradient, (model, "dp=3"), ranks=3), [gradient(0, model, None)] * 3)


@pytest.mark.parametrize("mesh", ["dp=2", "dp=2,pp=2"])
@pytest.mark.parametrize("on_submesh", [False, True])
def test_a_batch_that_is_already_cut_stays_where_it_is(mesh, on_submesh):
    def step(rank, model):
        grid = sw.make_mesh(mesh)
        home = grid["dp"] if on_submesh else grid
        placements = [sw.Shard(0, [2, 5]) if name == "dp" else sw.Replicate() for name in home.mesh_dim_names]
        cut = {**batch, "tokens": sw.distribute_tensor(batch["tokens"], home, placements)}
        model = sw.parallelize(model, grid, microbatches=3)
        model.forward_backward(cut, loss_fn=small.cross_entropy)
        model.zero_grad()
        cut["labels"] = sw.distribute_tensor(batch["labels"], home, placements)
        with sw.record() as log:
            loss = model.forward_backward(cut, loss_fn=small.cross_entropy)
        assert not {event.op for event in log} & {"all_gather", "all_to_all"}
        return loss, small.gradients(model)

    model, batch = small.seeded(small.Tagger), small.tagging()
    results = sw.simulate(step, (model,), ranks=models.ranks_of(mesh))
    small.assert_same_step(results, small.plain_step(model, batch, small.cross_entropy))


class Routed(nn.Module):
    """Only the first row reaches `rare`, and no row reaches `unused`."""

    def __init__(self):
        super().__init__()
        self.common, self.rare, self.unused = (nn.Linear(6, 6) for _ in range(3))

    def forward(self, input):
        return self.common(input) + self.rare(input[input[:, 0] > 50]).sum(0)


def test_a_parameter_that_only_one_ranks_rows_reach():
    batch = small.regression()
    batch["input"][0, 0] = 51
    results = small.assert_step_matches(small.seeded(Routed), batch, "dp=3", small.squared_error)
    assert results[2][1]["unused.weight"] is None and results[2][1]["rare.weight"].any()


def test_a_single_row_is_shared_and_a_frozen_weight_stays_frozen():
    def loss_fn(output, batch):
        return small.squared_error(output * batch["gain"], batch)

    model = small.seeded(small.mlp)
    model[0].weight.requires_grad_(False)
    batch = small.regression() | {"gain": torch.arange(6.0)[None]}
    small.assert_step_matches(model, batch, "dp=2", loss_fn, microbatches=2)


def test_the_model_keeps_its_names_and_attributes_and_saves_for_from_pretrained(tmp_path):
    def save(rank, model):
        names = [name for name, _ in model.named_parameters()]
        model = sw.parallelize(model, sw.make_mesh(dp=2))
        assert [name for name, _ in model.named_parameters()] == names
        assert model.lm_head.weight is model.model.embed_tokens.weight and model.config.num_attention_heads == 9
        weights = models.train(model, models.batches("llama")[:1])["weights"]
        model.save_pretrained(tmp_path)
        return weights

    weights = sw.simulate(save, (models.build("llama"),), ranks=2)[1]
    opened = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float64)
    torch.testing.assert_close(dict(opened.state_dict()), weights, rtol=0, atol=0)


@pytest.mark.parametrize("norm_type", [1, 2, float("inf")])
def test_clipping_counts_every_element_once(norm_type):
    def clip(rank, model):
        model = sw.parallelize(model, sw.make_mesh(dp=2, pp=2))
        model.forward_backward(batch, loss_fn=small.cross_entropy)
        return model.clip_grad_norm_(0.01, norm_type), small.gradients(model)

    model, batch = small.seeded(small.Tagger), small.tagging()
    results = sw.simulate(clip, (model,), ranks=4)
    small.cross_entropy(model(batch["tokens"]), batch).backward()
    small.assert_same_step(
        results, (nn.utils.clip_grad_norm_(model.parameters(), 0.01, norm_type), small.gradients(model))
    )


class TwoOffsets(nn.Module):
    """Autograd gives both offsets views of one gradient."""

    def __init__(self):
        super().__init__()
        self.linear, self.first, self.second = nn.Linear(6, 6), *(nn.Parameter(torch.randn(6)) for _ in range(2))

    def forward(self, input):
        return self.linear(input * (self.first.view(1, 6) + self.second.view(1, 6)))


@pytest.mark.parametrize(("mesh", "microbatches"), [("dp=1", 3), ("dp=2", 1), ("dp=2", 2)])
def test_parameters_that_are_handed_one_gradient_each_get_their_own(mesh, microbatches):
    assert_step_matches(seeded(TwoOffsets), regression(), mesh, squared_error, microbatches=microbatches)


def test_a_function_defined_inside_forward_does_not_outlive_its_step():
    classes = weakref.WeakSet()

    def loss_fn(output, batch):
        class Same(torch.autograd.Function):
            forward = backward = staticmethod(lambda ctx, value: value.clone())

        classes.add(Same)
        return squared_error(Same.apply(output), batch)

    assert_step_matches(seeded(mlp), regression(), "dp=2", loss_fn, microbatches=2)
    for _ in range(3):  # a class and its twin go one after the other
        gc.collect()
    assert not classes
