import contextlib

import pytest
import torch

import shardwise as sw
from shardwise.pipelining import Schedule, make_schedule
from shardwise.pipelining.executor import Executor, Message, closing_backwards, with_early_last_gradients
from shardwise.pipelining.named_schedules import SCHEDULES
from shardwise.runtime.world import current


class Product:
    """Each stage multiplies by its own weight. Microbatch m is m + 1 ones, and passes on a value that nothing uses."""

    def __init__(self, stages):
        self.weights = [torch.tensor(2.0 + stage, requires_grad=True) for stage in range(stages)]

    def forward(self, stage, microbatch, received):
        assert received is None or received.note == (stage - 1, microbatch)
        value = self.weights[stage] * (torch.ones(microbatch + 1) if received is None else received.tensors[0])
        return Message((stage, microbatch), [value.sum()] if stage + 1 == len(self.weights) else [value, value * 2])

    def backward_context(self, stage, microbatch):
        return contextlib.nullcontext()


@pytest.mark.parametrize("sends_block", [False, True])
@pytest.mark.parametrize(("ranks", "microbatches"), [(1, 3), (3, 2), (4, 9)])
@pytest.mark.parametrize("name", SCHEDULES)
def test_every_schedule_gives_each_stage_its_gradient(name, ranks, microbatches, sends_block):
    def run(rank):
        current().fabric._blocking_sends = sends_block
        work = Product(schedule.stages)
        Executor(schedule, current().everyone, sends_block=sends_block).run(work)
        return {stage: weight.grad.item() for stage, weight in enumerate(work.weights) if weight.grad is not None}

    schedule = with_early_last_gradients(make_schedule(name, ranks, microbatches))
    loss = torch.arange(2, 2 + schedule.stages).prod().item() * sum(range(microbatches + 1))
    expected = [{stage: loss / (2 + stage) for stage in schedule.stages_of(rank)} for rank in range(ranks)]
    assert sw.simulate(run, ranks=ranks) == expected


def test_only_a_last_backward_that_another_stage_waits_for_is_split():
    schedule = with_early_last_gradients(make_schedule("1f1b", 2, 2))
    assert schedule == Schedule.parse("0F0 0F1 0B0 0B1\n1F0 1B0 1F1 1I1 1W1")


@pytest.mark.parametrize(
    ("name", "ranks", "expected"),
    [
        ("1f1b", 2, ["", "1B6"]),
        ("1f1b", 4, ["", "1B6", "2B4 2B5 2B6", "3B4 3B5 3B6"]),
        ("gpipe", 3, ["", "1B6", "2B4 2B5 2B6"]),
        ("zero-bubble", 2, ["", ""]),
    ],
)
def test_closing_products_fill_the_last_wait_within_the_schedules_peak(name, ranks, expected):
    schedule = with_early_last_gradients(make_schedule(name, ranks, 8))
    assert [" ".join(map(str, sorted(closing_backwards(schedule, rank)))) for rank in range(ranks)] == expected
