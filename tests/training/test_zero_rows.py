import copy

import pytest
import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

import shardwise as sw
from shardwise.tensor import zero_rows
from shardwise.tensor.rules import contraction
from tests.training import small
from tests.training.test_fused_head import multiplications


@pytest.fixture(autouse=True)
def any_size(monkeypatch):
    monkeypatch.setattr(zero_rows, "_SMALLEST_PRODUCT", 1)
    monkeypatch.setattr(contraction, "SMALLEST_WEIGHT", 1)


class Mixing(nn.Module):
    """A token sees the earlier ones, so only those after a sample's last target have no gradient."""

    def __init__(self, hidden=8):
        super().__init__()
        self.up, self.down = nn.Linear(6, hidden), Conv1D(6, hidden)

    def forward(self, x):
        return x + self.down(self.up(x.cumsum(1)).relu_())


def tagger(hidden=8):
    return small.seeded(small.Tagger, layer=lambda: Mixing(hidden))


@pytest.mark.parametrize(
    ("mesh", "options"),
    [("dp=3", {}), ("dp=2", {"microbatches": 2}), ("fsdp=2,tp=2", {}), ("sp=2", {}), ("fsdp=2", {"recompute": True})],
)
def test_a_padded_batch_gives_the_one_device_step(mesh, options):
    model = tagger()
    model.layers[0].up.weight.requires_grad_(False)
    small.assert_step_matches(model, small.tagging(), mesh, small.cross_entropy, **options)


@pytest.mark.parametrize("hidden", [8, 512])  # as wide as a head, and the model's last matrix
def test_backward_multiplies_only_the_rows_that_have_a_gradient(hidden):
    batch = small.tagging()
    rows, counted = batch["labels"].numel(), int((batch["labels"] >= 0).sum())
    found = multiplications(tagger(hidden), batch, "dp=1", small.cross_entropy)
    assert found == (rows + 2 * counted) * (3 * 2 * 6 * hidden + 66)


def test_an_infinite_input_in_such_a_row_still_spoils_the_weights_gradient():
    batch = {"input": small.regression()["input"], "labels": torch.tensor([1, 2, 0, -100, -100, -100, -100])}
    batch["input"][-1, 0] = torch.inf
    model = small.seeded(nn.Linear, 6, 3)

    def loss_fn(output, batch):
        return output.where(batch["labels"][:, None] >= 0, 0).square().sum()

    ((_, found),) = small.step_on_mesh(model, batch, "dp=1", loss_fn)
    assert found["weight"].isnan().any()
    torch.testing.assert_close(found, small.plain_step(model, batch, loss_fn)[1], equal_nan=True)


def test_a_gradient_penalty():
    def run(model):
        loss = small.cross_entropy(model(batch["tokens"], labels=batch["labels"]), batch)
        (gradient,) = torch.autograd.grad(loss, model.embedding.weight, create_graph=True)
        gradient.square().sum().backward()
        return small.gradients(model)

    class Labelled(small.Tagger):
        def forward(self, tokens, labels):
            return super().forward(tokens)

    model, batch = small.seeded(Labelled, layer=Mixing), small.tagging()
    found = sw.simulate(lambda rank, model: run(sw.parallelize(model, sw.make_mesh("dp=2"))), (model,), ranks=2)
    torch.testing.assert_close(found, [run(copy.deepcopy(model))] * 2, **small.EXACT)
