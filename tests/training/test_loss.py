import pytest
import torch
import torch.nn.functional as F

import shardwise as sw
from tests import models
from tests.training import small

CLASS_WEIGHTS = torch.linspace(0.1, 3, 11, dtype=torch.float64)


def token_losses(output, batch):
    return F.cross_entropy(output.transpose(1, 2), batch["labels"], reduction="none")


def by_hand(output, batch):
    counted = batch["labels"] >= 0
    picked = output.log_softmax(-1).gather(-1, batch["labels"].clamp(min=0)[..., None])[..., 0]
    return -(picked * counted).sum() / counted.sum().clamp(min=1)


LOSSES = {
    "plain": small.cross_entropy,
    "shifted": lambda output, batch: F.cross_entropy(output[:, :-1].transpose(1, 2), batch["labels"][:, 1:]),
    "class weights": lambda output, batch: F.cross_entropy(output.transpose(1, 2), batch["labels"], CLASS_WEIGHTS),
    "another ignored label": lambda output, batch: F.cross_entropy(
        output.transpose(1, 2), batch["labels"].clamp(min=0), ignore_index=0
    ),
    "scaled": lambda output, batch: small.cross_entropy(output, batch) / 4 + 1,
    "masked sum": lambda output, batch: token_losses(output, batch).sum() / (batch["labels"] >= 0).sum(),
    "mean with padding": lambda output, batch: token_losses(output, batch).mean() / 2,
    "mean of a selection": lambda output, batch: token_losses(output, batch)[batch["labels"] >= 0].mean(),
    "by hand": by_hand,
    "without labels": lambda output, batch: output.square().mean(),
    "rows first": lambda output, batch: output.square().mean(-3).sum(0).mean(),
    "of gathered tensors": lambda output, batch: small.cross_entropy(
        small.whole(output), {"labels": small.whole(batch["labels"])}
    ),
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("mesh", ["dp=1", "dp=2,pp=2"])
@pytest.mark.parametrize("loss", LOSSES)
def test_a_mean_is_over_the_whole_batch(loss, mesh):
    batch = small.tagging()
    batch["labels"][[0, 1, 4]] = -100  # the first microbatch has no targets, on either mesh
    small.assert_step_matches(small.seeded(small.Tagger), batch, mesh, LOSSES[loss], microbatches=4)


@pytest.mark.parametrize("mesh", ["dp=1", "pp=2"])
def test_samples_of_11_and_101_tokens_give_the_gradient_of_110_targets(mesh):
    batch = models.batch("llama", 2, 101)
    batch["attention_mask"] = (torch.arange(101) < torch.tensor([[11], [101]])).long()
    batch["labels"] = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
    model = models.build("llama", layers=2)
    results = sw.simulate(
        models.train_on_mesh, (model, [batch], mesh, {"microbatches": 2}), ranks=models.ranks_of(mesh)
    )
    torch.testing.assert_close(results[0], models.train_plain(model, [batch]), **models.TOLERANCE)


def test_a_count_given_to_the_model_is_not_divided_by_again():
    batch = models.batch("llama") | {"num_items_in_batch": 17}
    model = models.build("llama", layers=1)
    results = sw.simulate(models.train_on_mesh, (model, [batch], "dp=2", {"microbatches": 2}), ranks=2)
    torch.testing.assert_close(results[0], models.train_plain(model, [batch]), **models.TOLERANCE)


def test_a_summed_loss_is_not_weighted():
    def loss_fn(output, batch):
        return F.cross_entropy(output.transpose(1, 2), batch["labels"], reduction="sum")

    small.assert_step_matches(small.seeded(small.Tagger), small.tagging(), "dp=2", loss_fn, microbatches=3)


def test_one_ranks_targets_are_all_ignored():
    batch = small.tagging()
    batch["labels"][4:] = -100
    small.assert_step_matches(small.seeded(small.Tagger), batch, "dp=2", small.cross_entropy)


def test_a_batch_without_targets_has_the_one_device_loss_and_gradients():
    batch = small.tagging()
    batch["labels"][:] = -100
    for loss, gradients in small.step_on_mesh(small.seeded(small.Tagger), batch, "pp=2", small.cross_entropy):
        assert loss.isnan() and not any(gradient.any() for gradient in gradients.values())


def hidden_mean(output, batch):
    counted = batch["labels"] >= 0
    return (token_losses(output, batch) * (counted / counted.sum().double())).sum()


@pytest.mark.filterwarnings("error")
def test_weight_fn_gives_the_count_and_a_weight_of_zero_adds_nothing():
    def weight_fn(batch):
        assert type(batch["labels"]) is torch.Tensor
        return (batch["labels"] >= 0).sum()

    batch = small.tagging()
    batch["labels"][[0, 1, 4]] = -100
    small.assert_step_matches(small.seeded(small.Tagger), batch, "dp=2,pp=2", hidden_mean, weight_fn, microbatches=4)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("mesh", ["dp=1", "pp=2"])
def test_with_weight_fn_each_microbatch_is_seen_alone(mesh):
    def curved(output, batch):
        return small.cross_entropy(output, batch).sqrt() + output.std()

    model, batch = small.seeded(small.Tagger), small.tagging()
    results = small.step_on_mesh(model, batch, mesh, curved, lambda batch: len(batch["labels"]), microbatches=2)
    parts = [{key: value[samples] for key, value in batch.items()} for samples in (slice(4), slice(4, 7))]
    loss = sum(curved(model(part["tokens"]), part) * len(part["tokens"]) for part in parts) / 7
    loss.backward()
    small.assert_same_step(results, (loss.detach(), small.gradients(model)))


def test_a_negative_weight_is_refused():
    with pytest.raises(sw.RankError, match="weight_fn must give one number of at least 0"):
        small.step_on_mesh(small.Tagger(), small.tagging(), "dp=1", small.cross_entropy, lambda _: -1, microbatches=2)


@pytest.mark.parametrize(("mesh", "microbatches"), [("dp=2", 1), ("dp=2", 2), ("pp=2,dp=2", 2)])
def test_two_calls_add_their_gradients(mesh, microbatches):
    loss_fn = LOSSES["class weights"]

    def twice(rank, model):
        model = sw.parallelize(model, sw.make_mesh(mesh), microbatches=microbatches)
        return sum(model.forward_backward(batch, loss_fn=loss_fn) for batch in data), small.gradients(model)

    model, data = small.seeded(small.Tagger), [small.tagging(7, 5, seed=1), small.tagging(4, 3, seed=2)]
    results = sw.simulate(twice, (model,), ranks=models.ranks_of(mesh))
    loss = sum(loss_fn(model(batch["tokens"]), batch) for batch in data)
    loss.backward()
    small.assert_same_step(results, (loss.detach(), small.gradients(model)))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("mesh", ["dp=1", "pp=2,dp=2"])
def test_a_weight_of_the_loss_alone_gets_its_gradient(mesh):
    def tempered(temperature):
        return lambda output, batch: LOSSES["class weights"](output * temperature, batch)

    def twice(rank, model, temperature):
        model = sw.parallelize(model, sw.make_mesh(mesh), microbatches=3)
        for _ in range(2):
            model.forward_backward(batch, loss_fn=tempered(temperature))
        return temperature.grad

    model, batch = small.seeded(small.Tagger), small.tagging()
    temperature = torch.tensor(1.5, dtype=torch.float64, requires_grad=True)
    found = sw.simulate(twice, (model, temperature), ranks=models.ranks_of(mesh))[-1]
    tempered(temperature)(model(batch["tokens"]), batch).backward()
    torch.testing.assert_close(found, 2 * temperature.grad, **small.EXACT)


@pytest.mark.filterwarnings("error")
def test_a_penalty_that_sees_only_the_last_stage_is_refused():
    def step(rank, model):
        def penalised(output, batch):
            return small.squared_error(output, batch) + sum(weight.square().sum() for weight in model.parameters())

        sw.parallelize(model, sw.make_mesh(pp=2)).forward_backward(small.regression(), loss_fn=penalised)

    with pytest.raises(sw.RankError, match="leaves out the other stages' weights"):
        sw.simulate(step, (small.seeded(small.mlp),), ranks=2)


def test_a_penalty_over_a_list_of_one_stages_weights_is_refused():
    def step(rank, model):
        model = sw.parallelize(model, sw.make_mesh(pp=2))
        weights = list(model.parameters())
        model.forward_backward(small.regression(), loss_fn=lambda out, _: out.sum() + sum(w.sum() for w in weights))

    with pytest.raises(sw.RankError, match=r"(?s)ValueError.*leaves out the other stages' weights"):
        sw.simulate(step, (small.seeded(small.mlp),), ranks=2)


@pytest.mark.filterwarnings("ignore:The samples of the batch are related")
def test_a_value_that_was_computed_before_the_step_gets_its_gradient():
    def step(rank, model, log_scale):
        scale, model = log_scale.exp(), sw.parallelize(model, sw.make_mesh(dp=2), microbatches=2)
        model.forward_backward(batch, loss_fn=lambda output, batch: small.cross_entropy(output * scale, batch))
        return log_scale.grad

    model, batch = small.seeded(small.Tagger), small.tagging()
    log_scale = torch.tensor(0.5, dtype=torch.float64, requires_grad=True)
    found = sw.simulate(step, (model, log_scale), ranks=2)
    small.cross_entropy(model(batch["tokens"]) * log_scale.exp(), batch).backward()
    torch.testing.assert_close(found, [log_scale.grad] * 2, **small.EXACT)
