import pytest
import torch
from torch import nn

import shardwise as sw
from tests.training import small


def annealed():
    steps = 0

    def loss_fn(output, batch):
        nonlocal steps
        steps += 1
        return small.cross_entropy(output, batch) / steps

    return loss_fn, lambda: steps


def boxed():
    steps = [0]

    def loss_fn(output, batch):
        steps[0] += 1
        return small.cross_entropy(output, batch) / steps[0]

    return loss_fn, lambda: steps


def logged():
    total = 0

    def loss_fn(output, batch):
        nonlocal total
        loss = small.cross_entropy(output, batch)
        total += loss.detach()
        return loss

    return loss_fn, lambda: float(total)


def baselined():
    baseline = torch.zeros((), dtype=torch.float64)

    def loss_fn(output, batch):
        loss = (output - baseline.clone()).square().mean()
        baseline.mul_(0.9).add_(0.1 * output.detach().mean())
        return loss

    return loss_fn, lambda: baseline


def centered():
    class Centered(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("center", torch.zeros(11, dtype=torch.float64))

        def forward(self, output):
            loss = (output - self.center).logsumexp(-1).mean()
            self.center = 0.5 * self.center + 0.5 * output.detach().mean((0, 1))
            return loss

    criterion = Centered()
    return (lambda output, batch: criterion(output)), lambda: small.whole(criterion.center)


def method():
    class Trainer:
        step = 0

        def loss(self, output, batch):
            self.step += 1
            return small.cross_entropy(output, batch) * self.step

    trainer = Trainer()
    return trainer.loss, lambda: trainer.step


class Meter:
    def __init__(self):
        self.total = 0.0

    def update(self, value):
        self.total += value.item()


def metered():
    meter, state = Meter(), {}

    def scale(batch):
        meter.update(batch["tokens"].double().mean())
        state["steps"] = state.get("steps", 0) + 1
        return meter.total * state["steps"]

    return (lambda output, batch: small.cross_entropy(output, batch) / scale(batch)), lambda: (meter.total, state)


def noisy():
    generator = torch.Generator().manual_seed(0)
    return lambda output, batch: (output * torch.rand(output.shape, generator=generator)).mean(), generator.get_state


@pytest.mark.parametrize("mesh", ["dp=2", "pp=2"])
@pytest.mark.parametrize("make", [annealed, boxed, logged, baselined, centered, method, metered, noisy])
def test_a_loss_functions_state_advances_once_in_a_step(make, mesh):
    def steps(rank, model):
        model, (loss_fn, state) = sw.parallelize(model, sw.make_mesh(mesh), microbatches=3), make()
        loss = sum(model.forward_backward(batch, loss_fn=loss_fn) for batch in batches)
        return (loss, small.gradients(model)), state()

    model, batches = small.seeded(small.Tagger), [small.tagging(seed=seed) for seed in range(3)]
    results, states = zip(*sw.simulate(steps, (model,), ranks=2), strict=True)
    loss_fn, state = make()
    loss = sum(loss_fn(model(batch["tokens"]), batch) for batch in batches)
    loss.backward()
    small.assert_same_step(results, (loss.detach(), small.gradients(model)))
    torch.testing.assert_close(states[-1], state())
