"""Where a transport can overlap, gathers and reductions run beside the passes, and the results stay the same."""

import collections
import math

import pytest
import torch
from torch import nn

import shardwise as sw
from shardwise.training import overlap
from shardwise.transport.simulated import SimulatedGroup
from tests import models
from tests.training import small
from tests.training.microbatching.oracle import assert_steps_match

BATCHES = [small.regression(seed=seed) for seed in range(3)]


@pytest.fixture
def events(monkeypatch):
    """Rank 0's starts and waits. A call's outputs are NaN until it is waited for, as they may be on a GPU."""
    log = []

    def started(name):
        def start(group, xs, outs, *args, **kwargs):
            results = [torch.empty_like(out) for out in outs]
            getattr(group, name)(xs, results, *args, **kwargs)
            for out in outs:
                out.data.fill_(math.nan if out.is_floating_point() else -1)
            note = log.append if group.fabric.rank == 0 else id
            note(f"start {name}")

            def finish():
                note(f"wait {name}")
                for out, result in zip(outs, results, strict=True):
                    out.data.copy_(result)

            return finish

        return start

    for name in ("all_reduce", "reduce_scatter", "all_gather"):
        monkeypatch.setattr(SimulatedGroup, f"start_{name}", started(name))
    monkeypatch.setattr(SimulatedGroup, "overlaps", lambda *_: True)
    monkeypatch.setattr(overlap, "_BUCKET_BYTES", (1, 1))
    return log


class Stack(nn.Module):
    def __init__(self, order=(0, 1, 2, 3), layer=small.Layer):
        super().__init__()
        self.layers, self.order = nn.ModuleList(layer() for _ in range(4)), order
        self.head = nn.Linear(6, 6)

    def forward(self, input):
        for place in self.order:
            input = self.layers[place](input)
        return self.head(input)


class Shifted(small.Layer):
    """Its shift's gradient is a view of the one that backward goes on with."""

    def __init__(self):
        super().__init__()
        self.shift = nn.Parameter(torch.randn(12))

    def forward(self, x):
        return x + self.shift.view(2, 6)


def events_of_second_step(events, mesh, loss_fn=small.squared_error, **options):
    def mark(module, args, output):
        if sw.rank() == 0 and output.requires_grad:
            output._local.register_hook(lambda _: events.append("layer"))

    def run(rank, model):
        for layer in model.layers:
            layer.linear.register_forward_hook(mark)
        model = sw.parallelize(model, sw.make_mesh(mesh), **options)
        for batch in BATCHES[:2]:
            if rank == 0:
                events.clear()
            model.forward_backward(batch, loss_fn=loss_fn)

    sw.simulate(run, (small.seeded(Stack),), ranks=models.ranks_of(mesh))
    return events


def needs_totals_first(output, batch):
    return output.square().mean() / (output - batch["target"]).square().mean()


@pytest.mark.parametrize("loss_fn", [small.squared_error, needs_totals_first])
def test_buckets_start_during_the_last_backward_alone(events, loss_fn):
    found = events_of_second_step(events, "dp=2", loss_fn, microbatches=2)
    assert found == ["layer"] * 4 + ["start all_reduce", "layer"] * 4 + ["wait all_reduce"] * 4


def test_a_reduce_scatter_runs_beside_the_next_backward(events):
    found = [event.split()[0] for event in events_of_second_step(events, "fsdp=2") if "gather" not in event]
    assert found == ["start", *["layer", "start", "wait"] * 4, "wait"]


@pytest.mark.parametrize(
    ("mesh", "order", "options"),
    [
        ("dp=3", (0, 1, 2, 3), {"microbatches": 2}),
        ("dp=2", (3, 1, 0, 1), {}),
        ("dp=2,fsdp=2", (0, 1, 2, 3), {"recompute": True}),
        ("fsdp=3", (0, 2, 2, 1), {"microbatches": 2, "keep_gathered": True, "recompute": True}),
        ("dp=2,pp=2", (0, 1, 2, 3), {"schedule": "zbv"}),
        ("fsdp=2,pp=2", (0, 1, 2, 3), {"schedule": "zbv", "keep_gathered": True}),
    ],
    ids=str,
)
def test_the_results_are_one_devices(events, mesh, order, options):
    assert_steps_match(small.seeded(Stack, order), BATCHES, mesh, small.squared_error, **options)
    assert any(event.startswith("start") for event in events)


def test_a_try_that_fails_in_its_last_backward_leaves_nothing(events):
    def centre(module, args):
        if args[0].requires_grad:
            args[0].register_hook(lambda grad: grad - grad.mean(0) + grad.mean(0) if events else grad)

    model = small.seeded(Stack)
    model.layers[1].register_forward_pre_hook(centre)  # relates the samples, once a bucket has started
    cost = assert_steps_match(model, BATCHES[:1], "dp=2", small.squared_error, microbatches=2)
    assert "all at once" in cost.warnings[0]
    assert events.count("start all_reduce") == events.count("wait all_reduce") > 4


def test_a_gradient_that_backward_still_reads_is_not_summed_in_place(events):
    batches = [small.regression(rows=4)]
    model = small.seeded(Stack, layer=Shifted)

    def step(rank, model):
        model = sw.parallelize(model, sw.make_mesh(dp=2))
        own = {key: value[2 * rank : 2 * rank + 2] for key, value in batches[0].items()}
        return model.forward_backward(own, loss_fn=small.squared_error, local=True), small.gradients(model)

    results = sw.simulate(step, (model,), ranks=2)
    loss = small.squared_error(torch.cat([model(half) for half in batches[0]["input"].chunk(2)]), batches[0])
    loss.backward()
    small.assert_same_step(results, (loss.detach(), small.gradients(model)))


def test_replicas_with_their_own_batches_may_run_different_blocks(events):
    orders, model = [(0, 1, 2, 3), (2,)], small.seeded(Stack)

    def step(rank, model):
        model.order = orders[rank]
        model = sw.parallelize(model, sw.make_mesh(dp=2))
        return model.forward_backward(BATCHES[rank], loss_fn=small.squared_error, local=True), small.gradients(model)

    results, loss = sw.simulate(step, (model,), ranks=2), 0
    for model.order, batch in zip(orders, BATCHES, strict=False):
        loss = loss + small.squared_error(model(batch["input"]), batch) / 2
    loss.backward()
    small.assert_same_step(results, (loss.detach(), small.gradients(model)))


@pytest.mark.parametrize("direction", ["forward", "backward"])
def test_a_failed_step_waits_for_nothing(events, direction):
    def fail(*_):
        events.append("failure")
        raise KeyError("on purpose")

    def run(rank, model):
        model = sw.parallelize(model, sw.make_mesh(dp=2, fsdp=2))
        model.forward_backward(BATCHES[0], loss_fn=small.squared_error)
        model.zero_grad()
        hook = fail if direction == "forward" else lambda _, __, output: output._local.register_hook(fail) and None
        with model.layers[0].linear.register_forward_hook(hook if rank == 0 else lambda *_: None):  # noqa: SIM117
            with pytest.raises(KeyError, match="on purpose"):
                model.forward_backward(BATCHES[1], loss_fn=small.squared_error)
        assert rank or events[-1] == "failure"
        return model.forward_backward(BATCHES[2], loss_fn=small.squared_error), small.gradients(model)

    model = small.seeded(Stack)
    results = sw.simulate(run, (model,), ranks=4)
    small.assert_same_step(results, small.plain_step(model, BATCHES[2], small.squared_error))


@pytest.mark.parametrize("overlaps", [False, True])
def test_keep_gathered_gathers_each_weight_once_a_step(monkeypatch, overlaps):
    def run(rank, model):
        model = sw.parallelize(model, sw.make_mesh(fsdp=2), microbatches=3, keep_gathered=True)
        with sw.record() as log:
            for batch in BATCHES:
                model.forward_backward(batch, loss_fn=small.squared_error)
            small.squared_error(model(batch["input"]), batch).backward()
        return collections.Counter(event.op for event in log)["all_gather"]

    monkeypatch.setattr(SimulatedGroup, "overlaps", lambda *_: overlaps)
    assert sw.simulate(run, (small.seeded(Stack),), ranks=2) == [4 * 5] * 2  # steps, and four layers and the head
