"""Testing distributed code in one process. Run it with `pytest test_with_simulate.py`."""

import pytest
import torch

import shardwise as sw
from shardwise import collectives


def global_mean(values):
    """The code under test: the mean of all ranks' values, of which each rank may have any number."""
    total, count = collectives.all_reduce([values.sum(), torch.tensor(len(values))])
    return total / count


@pytest.mark.parametrize("lengths", [[4], [3, 1], [2, 0, 5]])
def test_any_split_gives_the_one_device_mean(lengths):
    values = torch.arange(sum(lengths), dtype=torch.float32)
    results = sw.simulate(lambda rank: global_mean(values.split(lengths)[rank]), ranks=len(lengths))
    assert results == [values.mean()] * len(lengths)


def test_it_takes_one_call():
    def calls(rank):
        with sw.record() as log:
            global_mean(torch.ones(3))
        return [call.op for call in log]

    assert sw.simulate(calls, ranks=2) == [["all_reduce"]] * 2


def test_a_rank_that_skips_the_call_is_an_error_and_not_a_hang():
    with pytest.raises(sw.RankError, match="all_reduce"):
        sw.simulate(lambda rank: global_mean(torch.ones(3)) if rank else None, ranks=2)
