"""A small model with a tie, buffers and a scalar, and the steps and comparisons that the checkpoint tests share."""

import math

import torch
from torch import nn
from torch.nn import functional

import shardwise as sw
from shardwise.mesh import parse_mesh


class Small(nn.Module):
    def __init__(self, seed=0, width=4, dropout=0.0):
        super().__init__()
        torch.manual_seed(seed)
        self.embedding = nn.Embedding(7, width)
        self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(width, width), nn.Dropout(dropout)) for _ in range(2))
        self.scale = nn.Parameter(torch.rand(()))
        self.head = nn.Linear(width, 7, bias=False)
        self.head.weight = self.embedding.weight
        self.register_buffer("shift", torch.randn(width))
        self.register_buffer("seed", torch.tensor(seed))
        self.double()

    def forward(self, tokens, labels):
        x = self.embedding(tokens) + self.shift
        for block in self.blocks:
            x = block(x).tanh()
        return functional.cross_entropy(self.head(x * self.scale), labels)


def placed(model, mesh):
    """`model` on the mesh, or as it is for None."""
    if mesh is None:
        return model
    return sw.parallelize(model, sw.make_mesh(mesh), cuts=["blocks.1"] if "pp" in mesh else None)


def on_mesh(mesh, function):
    return sw.simulate(lambda rank: function(), ranks=1 if mesh is None else math.prod(parse_mesh(mesh).values()))


def take_steps(model, optimizer, steps):
    for step in steps:
        batch = {"tokens": (torch.arange(5) + step) % 7, "labels": (torch.arange(5) * 3 + step) % 7}
        if hasattr(model, "forward_backward"):
            model.forward_backward(batch)
        else:
            model(**batch).backward()
        optimizer.step()
        optimizer.zero_grad()


def weights_of(model):
    found = model.full_state_dict() if hasattr(model, "full_state_dict") else model.state_dict()
    return {name: tensor.clone() for name, tensor in found.items()}


def save_trained(folder, mesh="fsdp=2", seed=0, extra=None):
    """Saves after a step of AdamW, and gives the weights."""

    def run():
        model = placed(Small(seed), mesh)
        optimizer = torch.optim.AdamW(model.parameters())
        take_steps(model, optimizer, [0])
        sw.save(folder, model, optimizer, extra)
        return weights_of(model)

    return on_mesh(mesh, run)[0]


def assert_equal(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
