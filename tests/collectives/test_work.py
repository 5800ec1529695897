import pytest
import torch

import shardwise as sw
from shardwise import collectives


def test_a_result_is_tracked_as_it_was_when_the_call_began():
    def work(rank):
        x = torch.tensor([rank + 1.0], requires_grad=True)
        tracked, barrier = collectives.all_gather(x, async_op=True), collectives.barrier(async_op=True)
        with torch.no_grad():
            untracked = collectives.all_reduce(x, async_op=True)
            assert tracked.wait() is tracked.wait()
        assert barrier.wait() is None and not untracked.wait().requires_grad
        tracked.wait().square().sum().backward()
        return x.grad.item(), untracked.wait().item()

    assert sw.simulate(work, ranks=2) == [(4, 3), (8, 3)]


def test_every_wait_raises_the_error_of_the_call():
    failures = iter([KeyError("once")])

    def finish():
        raise next(failures)

    work = collectives.Work(finish)
    for _ in range(2):
        with pytest.raises(KeyError, match="once"):
            work.wait()
