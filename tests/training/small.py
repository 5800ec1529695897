"""Small plain models, and a comparison of one step on a mesh with the plain model."""

import copy

import torch
import torch.nn.functional as F
from torch import nn

import shardwise as sw
from tests.models import ranks_of

EXACT = {"rtol": 1e-10, "atol": 1e-12}


def seeded(build, *args, **kwargs):
    torch.manual_seed(0)
    return build(*args, **kwargs).double()


def mlp(layers=4, width=6, between=nn.Tanh):
    return nn.Sequential(*(module for _ in range(layers) for module in (nn.Linear(width, width), between())))


class Layer(nn.Module):
    def __init__(self, width=6):
        super().__init__()
        self.linear = nn.Linear(width, width)

    def forward(self, x):
        return x + self.linear(x).tanh()


class Tagger(nn.Module):
    """Gives logits for each token, through a head that is the embedding."""

    def __init__(self, layers=3, layer=Layer):
        super().__init__()
        self.embedding = nn.Embedding(11, 6)
        self.layers = nn.ModuleList(layer() for _ in range(layers))

    def trunk(self, x):
        for layer in self.layers:
            x = layer(x)
        return x

    def forward(self, tokens):
        return F.linear(self.trunk(self.embedding(tokens)), self.embedding.weight)


def regression(rows=7, width=6, seed=1):
    generator = torch.Generator().manual_seed(seed)
    x, y = torch.randn(2, rows, width, dtype=torch.float64, generator=generator)
    return {"input": x, "target": y}


def tagging(rows=7, length=5, seed=1):
    generator = torch.Generator().manual_seed(seed)
    tokens, labels = torch.randint(11, (2, rows, length), generator=generator)
    padding = torch.arange(length) > torch.arange(rows)[:, None] % length
    return {"tokens": tokens, "labels": labels.masked_fill(padding, -100)}


def squared_error(output, batch):
    return F.mse_loss(output, batch["target"])


def cross_entropy(output, batch):
    return F.cross_entropy(output.flatten(0, 1), batch["labels"].flatten())


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, sw.DTensor) else tensor


def gradients(model):
    named = model.named_parameters(remove_duplicate=False)
    return {name: None if parameter.grad is None else whole(parameter.grad) for name, parameter in named}


def plain_step(model, batch, loss_fn):
    """The loss and gradients of a copy of `model`, which takes the batch's first entry."""
    model = copy.deepcopy(model)
    loss = loss_fn(model(next(iter(batch.values()))), batch)
    loss.backward()
    return loss.detach(), gradients(model)


def assert_same_step(results, expected, tolerance=EXACT):
    """`results` are the ranks' losses and gradients. Together the ranks must have every parameter."""
    for loss, found in results:
        torch.testing.assert_close(loss, expected[0], **tolerance)
        torch.testing.assert_close(found, {name: expected[1][name] for name in found}, **tolerance)
    assert {name for _, found in results for name in found} == set(expected[1])


def step_on_mesh(model, batch, mesh, loss_fn, weight_fn=None, **options):
    def step(rank, model):
        model = sw.parallelize(model, sw.make_mesh(mesh), **options)
        return model.forward_backward(batch, loss_fn=loss_fn, weight_fn=weight_fn), gradients(model)

    return sw.simulate(step, (model,), ranks=ranks_of(mesh))


def assert_step_matches(model, batch, mesh, loss_fn, weight_fn=None, **options):
    results = step_on_mesh(model, batch, mesh, loss_fn, weight_fn, **options)
    assert_same_step(results, plain_step(model, batch, loss_fn))
    return results
