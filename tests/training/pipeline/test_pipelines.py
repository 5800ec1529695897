import weakref

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import shardwise as sw
from shardwise.pipelining import Schedule, SplitPoint, pipe_split, pipeline
from shardwise.pipelining.named_schedules import SCHEDULES
from shardwise.runtime.world import current
from tests import models
from tests.training import small


@pytest.mark.parametrize("stages", [2, 3])
@pytest.mark.parametrize("name", models.NAMES)
def test_matches_one_device(name, stages):
    models.assert_matches_one_device(name, f"pp={stages}", microbatches=4)


@pytest.mark.parametrize("mesh", ["pp=2", "pp=2,dp=2"])
@pytest.mark.parametrize("schedule", SCHEDULES)
def test_every_schedule_matches_one_device(schedule, mesh):
    models.assert_matches_one_device("llama", mesh, microbatches=4, schedule=schedule)


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_every_schedule_finishes_when_every_send_blocks(schedule):
    def step(rank, model):
        model = sw.parallelize(model, sw.make_mesh(pp=3), microbatches=5, schedule=schedule)
        current().fabric._blocking_sends = True
        model.forward.func.__self__._steps._runner._executor(5).sends_block = True
        return model.forward_backward(batch, loss_fn=small.cross_entropy), small.gradients(model)

    model, batch = small.seeded(small.Tagger, 6), small.tagging()
    small.assert_same_step(sw.simulate(step, (model,), ranks=3), small.plain_step(model, batch, small.cross_entropy))


def test_a_written_schedule():
    schedule = Schedule.parse("0F1 0F0 0B0 0I1 0W1\n1F1 1F0 1I0 1B1 1W0")
    small.assert_step_matches(
        small.seeded(small.Tagger), small.tagging(), "pp=2", small.cross_entropy, schedule=schedule
    )


@pytest.mark.parametrize("cut", ["encoder.block.1", "decoder.block.0", "decoder.block.1"])
def test_t5_may_be_cut_anywhere(cut):
    models.assert_matches_one_device("t5", "pp=2", cuts=[cut], shapes=[(3, 6)], schedule="zero-bubble")


def held_by_ranks(model, mesh, **options):
    def names(rank, model):
        return list(sw.parallelize(model, sw.make_mesh(mesh), **options).state_dict())

    return sw.simulate(names, (model,), ranks=models.ranks_of(mesh))


def test_a_rank_keeps_only_its_stages_weights():
    model = models.build("llama", tie_word_embeddings=False)
    first, second = held_by_ranks(model, "pp=2", cuts=["model.layers.1"])
    assert first + second == list(model.state_dict())
    assert second[0].startswith("model.layers.1.")


@pytest.mark.parametrize(("vocabulary", "first_layers"), [(10, 2), (330, 3), (3000, 4)])
def test_the_balance_counts_the_head(vocabulary, first_layers):
    first, _ = held_by_ranks(models.build("llama", vocab_size=vocabulary), "pp=2")
    assert sum(name.endswith("input_layernorm.weight") for name in first) == first_layers


def test_the_head_alone_may_be_a_stage():
    models.assert_matches_one_device("gpt2", "pp=2", config={"vocab_size": 2000}, shapes=[(3, 6)])


def test_stages_with_norms_3_and_4_are_clipped_by_5():
    def clip(rank):
        model = sw.parallelize(nn.Sequential(*(nn.Linear(1, 1, bias=False) for _ in range(2))), sw.make_mesh(pp=2))
        (weight,) = model.parameters()
        weight.grad = torch.full_like(weight, 3.0 + rank)
        return model.clip_grad_norm_(1.0).item(), weight.grad.item()

    assert sw.simulate(clip, ranks=2) == [pytest.approx((5, 0.6), rel=1e-5), pytest.approx((5, 0.8), rel=1e-5)]


def test_tied_weights_stay_equal_on_their_ranks():
    def train(rank, model):
        models.train(sw.parallelize(model, sw.make_mesh(pp=3)), models.batches("llama"))
        return {name: weight.full_tensor() for name, weight in model.named_parameters() if "embed" in name}

    first, middle, last = sw.simulate(train, (models.build("llama"),), ranks=3)
    assert first and not middle
    torch.testing.assert_close(first, last, rtol=0, atol=0)


@pytest.mark.parametrize("mesh", ["dp=2", "pp=3", "pp=2,dp=2"])
@pytest.mark.parametrize("name", ["llama", "t5"])
def test_evaluation_gives_every_rank_the_output(name, mesh):
    def evaluate(rank, model):
        model = sw.parallelize(model, sw.make_mesh(mesh)).eval() if mesh and rank is not None else model.eval()
        with torch.no_grad():
            output = model(batch["input_ids"], attention_mask=batch["attention_mask"], labels=batch["labels"])
        return output.loss, output.logits

    model, batch = models.build(name, dropout=0.1), models.batch(name)
    results = sw.simulate(evaluate, (model,), ranks=models.ranks_of(mesh))
    torch.testing.assert_close(results, [evaluate(None, model)] * len(results), **models.TOLERANCE)


@pytest.mark.parametrize(("schedule", "peaks"), [("1f1b", [3, 2, 1]), ("gpipe", [8, 8, 8])])
def test_how_many_microbatches_activations_a_rank_holds(schedule, peaks):
    class Kept:
        def __init__(self, tensor):
            self.tensor = tensor.detach()

    def measure(rank, model):
        model = sw.parallelize(model, sw.make_mesh(pp=3), microbatches=8, schedule=schedule)
        forwards, peak = [], 0

        def keep(tensor):
            nonlocal peak
            forwards[-1].add(kept := Kept(tensor))
            peak = max(peak, sum(map(bool, forwards)))
            return kept

        model.register_forward_pre_hook(lambda *_: forwards.append(weakref.WeakSet()))
        with torch.autograd.graph.saved_tensors_hooks(keep, lambda kept: kept.tensor):
            model.forward_backward(small.regression(8), loss_fn=small.squared_error)
        assert not any(forwards)
        return peak

    assert sw.simulate(measure, (small.seeded(small.mlp, 3),), ranks=3) == peaks


class Skipping(small.Tagger):
    def trunk(self, x):
        outputs = []
        for layer in self.layers:
            x = layer(x)
            outputs.append(x)
        return x + outputs[0].sin()


class ResidualOutside(small.Tagger):
    def trunk(self, x):
        for layer in self.layers:
            x = x + layer(x)
            x *= 0.5
        return x


class WritesBetween(small.Tagger):
    def trunk(self, x):
        outputs = []
        for layer in self.layers:
            x = layer(x)
            x += 1
            outputs.append(x)
        return sum(outputs)


class Conditioned(small.Tagger):
    """Every block takes a value from a layer that is defined after them."""

    def __init__(self, layers):
        super().__init__(layers)
        self.condition = nn.Linear(6, 6)

    def trunk(self, x):
        shift = self.condition(x)
        for layer in self.layers:
            x = layer(x + shift)
        return x


class Reversed(small.Tagger):
    def trunk(self, x):
        for layer in reversed(self.layers):
            x = layer(x)
        return x


class Checkpointed(small.Tagger):
    def trunk(self, x):
        for layer in self.layers:
            x = checkpoint(layer, x, use_reentrant=False)
        return x


class SharedBlock(small.Tagger):
    def __init__(self, layers):
        super().__init__(layers)
        self.layers[-1] = self.layers[0]


@pytest.mark.parametrize("schedule", ["1f1b", "zbv"])
@pytest.mark.parametrize(
    "kind", [Skipping, ResidualOutside, WritesBetween, Conditioned, Reversed, Checkpointed, SharedBlock]
)
def test_other_models_made_of_blocks(kind, schedule):
    small.assert_step_matches(small.seeded(kind, 6), small.tagging(), "pp=3", small.cross_entropy, schedule=schedule)


SEQUENTIALS = {
    "flat": lambda: small.mlp(between=lambda: nn.ReLU(inplace=True)),
    "nested": lambda: nn.Sequential(nn.Linear(6, 6), small.mlp(), nn.Unflatten(1, (2, 3)), nn.Flatten()),
    "transformer": lambda: nn.Sequential(
        nn.Unflatten(1, (3, 2)),
        nn.TransformerEncoder(
            nn.TransformerEncoderLayer(2, 1, 4, 0.0, batch_first=True), 3, enable_nested_tensor=False
        ),
        nn.Flatten(),
    ),
}


@pytest.mark.parametrize("kind", SEQUENTIALS)
def test_sequential(kind):
    small.assert_step_matches(small.seeded(SEQUENTIALS[kind]), small.regression(), "pp=3", small.squared_error)


class Unguessable(small.Tagger):
    def forward(self, pair):
        return super().forward(pair["left"]) + pair["right"][..., None]


def test_inputs_that_cannot_be_guessed_work_and_a_sample_saves_memory():
    model, batch = small.seeded(Unguessable), small.tagging()
    batch = {"pair": {"left": batch["tokens"], "right": batch["tokens"].double()}, "labels": batch["labels"]}
    for sample, holders in ((None, [True, True, True]), (batch, [True, False, True])):
        results = small.assert_step_matches(model, batch, "pp=3", small.cross_entropy, sample=sample)
        assert ["embedding.weight" in gradients for _, gradients in results] == holders


def test_batch_statistics_are_the_whole_batchs_and_come_from_the_stage_that_runs_them():
    class Normed(small.Tagger):
        def __init__(self):
            super().__init__()
            self.norm = nn.BatchNorm1d(5)

        def trunk(self, x):
            return self.norm(super().trunk(x))

    def step(rank, model, microbatches):
        model = sw.parallelize(model, sw.make_mesh(pp=2), microbatches=microbatches)
        model.forward_backward(batch, loss_fn=small.cross_entropy)
        return model.full_state_dict()

    model, batch = small.seeded(Normed), small.tagging()
    with pytest.warns(UserWarning, match="related by batch_norm"):
        results = sw.simulate(step, (model, 2), ranks=2)
    results += sw.simulate(step, (model, 1), ranks=2)
    model(batch["tokens"])
    torch.testing.assert_close(results, [dict(model.state_dict())] * 4)


class Marked(small.Tagger):
    def trunk(self, x):
        skipping = x
        for layer in self.layers:
            x = layer(x)
            pipe_split()
        return x * skipping


@pytest.mark.parametrize(
    ("mesh", "schedule"), [("pp=4", "1f1b"), ("pp=2,dp=2", "zbv"), ("pp=3", "gpipe"), ("dp=2", "1f1b")]
)
def test_a_pipe_runs_over_ranks(mesh, schedule):
    def step(rank, pipe):
        pipe = sw.parallelize(pipe, sw.make_mesh(mesh), schedule=schedule, microbatches=3)
        loss = pipe.forward_backward(batch, loss_fn=lambda output, batch: small.cross_entropy(output[0], batch))
        with torch.no_grad():
            torch.testing.assert_close(pipe(batch["tokens"]), (model(batch["tokens"]),))
        return loss, small.gradients(pipe)

    model, batch = small.seeded(Marked), small.tagging()
    results = sw.simulate(step, (pipeline(model, (batch["tokens"][:2],)),), ranks=models.ranks_of(mesh))
    small.assert_same_step(results, small.plain_step(model, batch, small.cross_entropy))
    assert ("layers.0.linear.weight" in results[-1][1]) == (mesh == "dp=2")


def test_a_traced_llama_matches_one_device_and_its_module_is_left_alone():
    model, data = models.build("llama", layers=2), models.batches("llama", [(7, 8), (3, 8)])
    pipe = pipeline(model, (), data[0], split_spec={"model.layers.1": SplitPoint.BEGINNING})
    results = sw.simulate(models.train_on_mesh, (pipe, data, "pp=2,dp=2", {}), ranks=4)
    alone = sw.simulate(lambda rank: models.train_on_mesh(rank, pipe, data, "dp=1", {}), ranks=1)
    torch.testing.assert_close([*results, *alone], [models.train_plain(model, data)] * 5, **models.TOLERANCE)


@pytest.mark.parametrize(("mesh", "use_cache"), [("dp=2", True), ("pp=2", False)])
@pytest.mark.parametrize("rows", [1, 3])
def test_generate(mesh, use_cache, rows):
    def generate(rank, model):
        model = model if rank is None else sw.parallelize(model, sw.make_mesh(mesh))
        return model.eval().generate(prompt, max_new_tokens=3, do_sample=False, use_cache=use_cache)

    model, prompt = models.build("llama", layers=2), torch.arange(3, 3 + 3 * rows).view(rows, 3)
    results = sw.simulate(generate, (model,), ranks=2)
    torch.testing.assert_close(results, [generate(None, model)] * 2)


def test_a_dry_run_is_made_once_for_each_kind_of_batch():
    def steps(rank, model):
        calls = []
        model.layers[2 * (1 - rank)].register_forward_hook(lambda *_: calls.append(1))  # a block of the other rank
        model = sw.parallelize(model, sw.make_mesh(pp=2))
        for rows, length in models.SHAPES:
            model.forward_backward(small.tagging(rows, length), loss_fn=small.cross_entropy)
        return len(calls)

    assert sw.simulate(steps, (small.seeded(small.Tagger),), ranks=2) == [2, 2]


class Unlisted(nn.Module):
    """Holds its blocks as attributes, and a weight of its own."""

    def __init__(self):
        super().__init__()
        self.position = nn.Parameter(torch.randn(6))
        self.first, self.second = small.Layer(), small.Layer()

    def forward(self, x):
        return self.second(self.first(x + self.position))


@pytest.mark.parametrize("mesh", ["pp=2", "pp=2,fsdp=2"])
def test_blocks_that_are_attributes(mesh):
    x, target = small.regression().values()
    small.assert_step_matches(small.seeded(Unlisted), {"x": x, "target": target}, mesh, small.squared_error)


@pytest.mark.parametrize("traced", [False, True])
def test_evaluation_of_a_model_with_a_weight_of_its_own(traced):
    model, x = small.seeded(Unlisted), small.regression()["input"]
    given = pipeline(model, (x,), split_spec={"second": SplitPoint.BEGINNING}) if traced else model
    for output in sw.simulate(lambda rank, model: sw.parallelize(model, sw.make_mesh(pp=2))(x), (given,), ranks=2):
        torch.testing.assert_close(output, (model(x),) if traced else model(x))


@pytest.mark.parametrize("mesh", ["pp=2", "dp=2"])
@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_evaluation_of_a_transformer_encoder_with_padding(mesh):
    @torch.no_grad()
    def evaluate(rank, model):
        return sw.parallelize(model, sw.make_mesh(mesh))(x, src_key_padding_mask=padding)

    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 8, batch_first=True), 2).eval()
    x, padding = torch.randn(7, 5, 4), small.tagging()["labels"] < 0
    for output in sw.simulate(evaluate, (model,), ranks=2):
        torch.testing.assert_close(output[~padding], model(x, src_key_padding_mask=padding)[~padding])
