import copy

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import shardwise as sw
from shardwise.pipelining import make_schedule
from tests import models
from tests.training import small


def on_every_rank(error, message, action, model, mesh="pp=2"):
    def attempt(rank, model):
        grid = sw.make_mesh(mesh)
        with pytest.raises(error, match=message):
            action(model, grid)

    sw.simulate(attempt, (model,), ranks=models.ranks_of(mesh))


@pytest.mark.parametrize(
    ("mesh", "options", "message"),
    [
        ("data=2", {}, "Unknown mesh axis 'data'. The axes for training are dp, fsdp, tp, sp, pp"),
        ("dp=2", {"schedule": "1b1f"}, "1b1f.*gpipe"),
        ("pp=4", {}, "4 stages, but the model has only 3 blocks"),
        ("pp=2", {"schedule": "zbv"}, "4 stages, but the model has only 3 blocks"),
        ("pp=2", {"schedule": make_schedule("1f1b", 3, 4)}, "for 3 ranks, but the mesh has pp=2"),
        ("pp=2", {"schedule": make_schedule("1f1b", 2, 4), "microbatches": 2}, "has 4 microbatches"),
        ("dp=2", {"compute_dtype": torch.int8}, "must be a floating dtype"),
        ("pp=2", {"microbatches": 0}, "positive integer"),
        ("pp=2", {"cuts": ["layers.7"]}, "not a block. The blocks are layers.0, layers.1, layers.2"),
        ("pp=2", {"cuts": ["layers.1", "layers.2"]}, "makes 3 stages, but the mesh and the schedule have 2"),
    ],
)
def test_options_that_do_not_fit_leave_the_model_as_it_was(mesh, options, message):
    def attempt(rank, model):
        with pytest.raises(ValueError, match=message):
            sw.parallelize(model, sw.make_mesh(mesh), **options)
        return sw.parallelize(model, sw.make_mesh(dp=-1)).full_state_dict()

    model = small.seeded(small.Tagger)
    torch.testing.assert_close(sw.simulate(attempt, (model,), ranks=models.ranks_of(mesh))[0], dict(model.state_dict()))


def test_models_that_cannot_be_taken_over():
    on_every_rank(ValueError, "only once", lambda m, mesh: sw.parallelize(sw.parallelize(m, mesh), mesh), small.mlp())
    on_every_rank(ValueError, "no ModuleList or Sequential", sw.parallelize, small.Layer())
    on_every_rank(ValueError, "meta device.*weights=", sw.parallelize, small.mlp().to("meta"))
    on_every_rank(TypeError, "takes an nn.Module", sw.parallelize, "gpt2")


def test_a_copy_that_is_made_too_late():
    model = small.seeded(small.mlp)
    on_every_rank(TypeError, "cannot be pickled", lambda model, mesh: copy.copy(sw.parallelize(model, mesh)), model)


BATCH = small.tagging(8)


@pytest.mark.parametrize(
    ("batch", "loss_fn", "error", "message"),
    [
        (
            BATCH | {"labels": BATCH["labels"][:6]},
            small.cross_entropy,
            ValueError,
            r"Targets of shape \[30\] do not fit",
        ),
        (tuple(BATCH.values()), small.cross_entropy, TypeError, "takes a mapping"),
        ({"ids": BATCH["tokens"]}, small.cross_entropy, ValueError, "needs tokens"),
        ({"tokens": BATCH["tokens"][:0]}, small.cross_entropy, ValueError, "no samples"),
        (BATCH | {"gain": torch.ones(8, requires_grad=True)}, small.cross_entropy, ValueError, "requires a gradient"),
        (BATCH, None, ValueError, "does not take labels"),
        ({"tokens": BATCH["tokens"]}, None, ValueError, "output has no loss"),
        (BATCH, lambda output, batch: output, ValueError, "one number"),
        (BATCH, lambda output, batch: output.detach().mean(), ValueError, "depends on no parameter"),
    ],
)
def test_bad_batches_and_losses(batch, loss_fn, error, message):
    def step(model, mesh):
        sw.parallelize(model, mesh).forward_backward(batch, loss_fn=loss_fn)

    on_every_rank(error, message, step, small.Tagger())


@pytest.mark.parametrize("mesh", ["dp=2", "pp=2"])
@pytest.mark.parametrize("change", [lambda labels: labels.flip(0), lambda labels: labels[:1]])
def test_ranks_that_pass_different_batches(mesh, change):
    def step(model, mesh):
        batch = BATCH | ({"labels": change(BATCH["labels"])} if sw.rank() else {})
        sw.parallelize(model, mesh).forward_backward(batch, loss_fn=small.cross_entropy)

    message = r"Ranks 0 and 1 passed different batches: they differ in batch\['labels'\]\. Every rank passes the same"
    on_every_rank(sw.CollectiveError, message, step, small.Tagger(), mesh)


def test_stages_that_pass_different_pieces_of_a_cut_batch():
    def step(model, mesh):
        rows = small.tagging(2, seed=sw.rank())
        batch = {key: sw.DTensor.from_local(rows[key], mesh, [sw.Shard(0), sw.Replicate()]) for key in rows}
        sw.parallelize(model, mesh).forward_backward(batch, loss_fn=small.cross_entropy)

    on_every_rank(sw.CollectiveError, "Ranks 0 and 1 passed different batches", step, small.Tagger(), "dp=2,pp=2")


def test_a_pipeline_refuses_a_cache_that_it_does_not_know():
    def evaluate(model, mesh):
        sw.parallelize(model, mesh)(**models.batch("llama"), past_key_values=[])

    on_every_rank(ValueError, "takes one of transformers' key-value caches", evaluate, models.build("llama", layers=2))


class Looping(small.Tagger):
    def trunk(self, x):
        return super().trunk(super().trunk(x))


class Reentrant(small.Tagger):
    def trunk(self, x):
        for layer in self.layers:
            x = checkpoint(layer, x, use_reentrant=True)
        return x


class Choosy(small.Tagger):
    def trunk(self, x):
        for layer in self.layers[int(x.abs().sum() > 0) :]:
            x = layer(x)
        return x


class Optional(small.Tagger):
    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.ones(()))

    def forward(self, tokens, labels=None):
        x = self.trunk(self.embedding(tokens) * self.gain)
        return x if labels is None else x * self.gain


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (Looping(), "calls layers.0 .stage 0. after layers.2 .stage 1."),
        (Reentrant(), "layers.0 inside a custom autograd.Function"),
        (Choosy(), "called layers.1 where it called layers.0 before"),
        (Optional(), "Stage 1 needs gain for this batch.*sample="),
    ],
)
def test_models_that_a_pipeline_would_get_wrong_are_refused(model, message):
    with pytest.raises(sw.RankError, match=message):
        small.step_on_mesh(model, small.tagging(), "pp=2", lambda output, batch: output.mean())


def test_a_pipeline_refuses_backward_and_calls_of_its_parts():
    def backward(model, mesh):
        sw.parallelize(model, mesh)(BATCH["tokens"]).sum().backward()

    def call_part(model, mesh):
        sw.parallelize(model, mesh).trunk(torch.zeros(2, 6))

    on_every_rank(sw.ShardwiseError, "Train with model.forward_backward", backward, small.Tagger())
    on_every_rank(sw.ShardwiseError, "is on another rank of the pipeline", call_part, small.Tagger())


@pytest.mark.parametrize(
    ("change", "difference"),
    [
        (lambda model: model[2].float(), r"2.weight, float64\[6, 6\], rank 2 has 2.weight, float32\[6, 6\]"),
        (lambda model: model.register_buffer("extra", torch.ones(2)), "nothing more, rank 2 has extra"),
    ],
)
def test_the_first_difference_between_the_ranks_models_is_named(change, difference):
    def run(rank, model):
        if rank == 2:
            change(model)
        with pytest.raises(sw.CollectiveError, match=f"where rank 0 has {difference}"):
            sw.parallelize(model, sw.make_mesh("dp=3"))

    sw.simulate(run, (small.seeded(small.mlp),), ranks=3)
