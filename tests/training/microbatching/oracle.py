"""Compares steps in microbatches with plain PyTorch, and counts the forwards that they took."""

import copy
import random
import warnings
from typing import NamedTuple

import numpy as np
import torch

import shardwise as sw
from tests.models import ranks_of
from tests.training import small

MESHES = [("dp=1", {"microbatches": 3}), ("dp=2,pp=2", {"microbatches": 3})]


class Cost(NamedTuple):
    forwards: int  # of the model on the last rank, in its last step
    warnings: list[str]


def assert_steps_match(model, batches, mesh, loss_fn, tolerance=small.EXACT, inputs=None, **options):
    """Takes an SGD step on each batch, and compares every loss and gradient, and the weights and buffers at the end."""

    def train(model, step):
        random.seed(0)
        np.random.seed(0)
        optimizer, found = torch.optim.SGD(model.parameters(), lr=0.01), []
        for batch in batches:
            found.append((step(copy.deepcopy(batch)), small.gradients(model)))
            optimizer.step()
            optimizer.zero_grad()
        return found

    def plain_step(batch):
        taken = batch if loss_fn is None else {key: batch[key] for key in inputs or list(batch)[:1]}
        output = plain(**taken)
        loss = output.loss if loss_fn is None else loss_fn(output, batch)
        loss.backward()
        return loss.detach().reshape(())

    def run(rank, model):
        def step(batch):
            calls.clear()
            return model.forward_backward(batch, loss_fn=loss_fn)

        calls = []
        model = sw.parallelize(model, sw.make_mesh(mesh), **options)
        model.register_forward_pre_hook(lambda *_: calls.append(1))
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            found = train(model, step)
        return found, model.full_state_dict(), Cost(len(calls), [str(each.message) for each in caught])

    results = sw.simulate(run, (model,), ranks=ranks_of(mesh))
    plain = copy.deepcopy(model)
    for step, expected in enumerate(train(plain, plain_step)):
        small.assert_same_step([found[step] for found, _, _ in results], expected, tolerance)
    for _, state, _ in results:
        torch.testing.assert_close(state, dict(plain.state_dict()), **tolerance)
    return results[-1][2]
