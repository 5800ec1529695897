"""Sorts, scans, transforms and repeats."""

import pytest
import torch

import shardwise as sw
from tests.tensor.oracle import assert_matches, values
from tests.tensor.rules.cases import COLUMNS, PENDING, ROWS, ids, table

test_along = table(
    {
        "sort": (lambda x: x.sort(stable=True, descending=True), [(ids(3, 2, 7), ROWS)], ""),
        "topk of a cut dim": (lambda x: x.topk(2), [((4, 7), COLUMNS)], "all_to_all"),
        "median": (lambda x: (x.median(1), x.kthvalue(2, 1, True)), [((2, 5), ROWS)], ""),
        "flip and roll": (lambda x: x.flip(1, 2).roll(1, -1), [((2, 3, 4), ROWS)], ""),
        "roll of a cut dim": (lambda x: x.roll(2, 0), [((5, 3), ROWS)], "all_to_all"),
        "fft": (lambda x: torch.fft.irfft2(torch.fft.rfftn(x, (4, 6))), [((2, 3, 4), ROWS)], ""),
        "scans": (lambda x: (x.cumsum(1), x.cumprod(1), x.cummax(1), x.clone().cumsum_(1)), [((2, 5), ROWS)], ""),
        "cumsum of a cut dim": (lambda x: x.cumsum(1), [((2, 7), sw.Shard(1, [3, 0, 4]))], "all_gather"),
        "cumsum of flags": (lambda x: x.cumsum(0), [(ids(2, 7).bool(), ROWS)], "all_gather"),
        "diff": (lambda x: x.diff(2, prepend=x[:, :1]), [((2, 5), ROWS)], ""),
        "diff of a cut dim": (lambda x: x.diff(), [((2, 9), COLUMNS)], "all_to_all"),
        "unfold of a cut dim": (lambda x: x.unfold(1, 3, 2), [((4, 9), COLUMNS)], "all_to_all"),
        "repeat": (lambda x: (x.repeat(2, 3, 2), x.tile((2,))), [((4, 2), ROWS)], ""),
        "repeat of a pending sum": (lambda x: x.repeat(2, 1), [((4, 2), PENDING)], ""),
        "repeat_interleave": (lambda x: (x.repeat_interleave(3, 0), x.repeat_interleave(2)), [((4, 2), ROWS)], ""),
        "counts as a tensor": (lambda x: x.repeat_interleave(torch.tensor([2, 0, 1]), 1), [((2, 3), ROWS)], ""),
    }
)


def test_an_op_that_needs_every_dim_whole_warns():
    with pytest.warns(sw.FallbackWarning, match="sort"):
        assert_matches(torch.sort, [values(5)], [ROWS], ops=["all_gather"])


def test_cumsum_sends_one_total_for_each_line():
    (call,) = assert_matches(lambda x: x.cumsum(1), [values(2, 30)], [COLUMNS])
    assert call.nbytes == 2 * 8
