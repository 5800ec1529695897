"""Reading and writing by positions and masks."""

import pytest
import torch
from torch.nn import functional as F

import shardwise as sw
from tests.tensor.oracle import assert_matches, values
from tests.tensor.rules.cases import COLUMNS, PENDING, ROWS, WHOLE, ids, table

KEPT = torch.tensor([True, False, False, False, True, True, False])


def assigned(x, index, value):
    x = x.clone()
    x[index] = value
    return x


test_reading = table(
    {
        "gather": (lambda x, i: x.gather(1, i), [((2, 5), ROWS), (ids(5, 2, 3), ROWS)], ""),
        "gather of a cut dim": (lambda x, i: x.gather(1, i), [((4, 2), COLUMNS), (ids(2, 4, 1), None)], ""),
        "gather by a cut index": (lambda x, i: x.gather(1, i), [((2, 5), None), (ids(5, 2, 4), COLUMNS)], ""),
        "index_select": (lambda x, i: x.index_select(1, i), [((2, 5), ROWS), (ids(5, 7), None)], ""),
        "few rows of many": (lambda x: x[[-1, 2, 2]], [((8, 2), ROWS)], ""),
        "one of each row": (lambda x, i: x[torch.arange(4), i], [((4, 5, 2), ROWS), (ids(5, 4), ROWS)], ""),
        "take_along_dim": (lambda x, i: x.take_along_dim(i, 1), [((2, 5, 3), ROWS), (ids(5, 2, 2, 1), ROWS)], ""),
        "one_hot": (F.one_hot, [(ids(5, 2, 3), ROWS)], "all_reduce"),
        "isin": (torch.isin, [(ids(5, 4, 3), ROWS), (ids(5, 2), None)], ""),
        "searchsorted": (torch.searchsorted, [(values(5).sort().values, WHOLE), ((4, 2), ROWS)], ""),
        "embedding": (lambda i, w: F.embedding(i, w, 1), [(ids(2, 4, 3), None), ((2, 3), ROWS)], ""),
        "embedding_bag": (F.embedding_bag, [(ids(5, 2, 3), ROWS), ((5, 3), None)], ""),
        "mask": (lambda x: x[x > 0], [((5, 3), ROWS)], "sizes"),
        "nonzero": (lambda x: (x > 0).nonzero(), [((2, 3, 2), ROWS)], "sizes"),
        "unfold": (lambda x: x.unfold(1, 3, 2), [((2, 7), ROWS)], ""),
    }
)

test_writing = table(
    {
        "scatter": (lambda x, i: x.scatter(1, i, 2.0), [((2, 5), ROWS), (ids(5, 2, 3), ROWS)], ""),
        "scatter_add_": (
            lambda x, i, y: x.clone().scatter_add_(1, i, y),
            [((2, 5), ROWS), (ids(5, 2, 3), None), ((2, 3), ROWS)],
            "",
        ),
        "index_add": (lambda x, y: x.index_add(1, ids(5, 3), y, alpha=2), [((2, 5), ROWS), ((2, 3), ROWS)], ""),
        "sums by position": (
            lambda x, i, y: x.scatter_add(0, i, y),
            [((3, 2), None), (ids(3, 2, 2), ROWS), ((2, 2), ROWS)],
            "",
        ),
        "sums of rows in place": (
            lambda x, i, y: x.clone().index_add_(0, i, y, alpha=2),
            [((3, 2), WHOLE), (ids(3, 7), None), ((7, 2), ROWS)],
            "all_reduce",
        ),
        "histc": (lambda i: i.double().histc(5, 0, 5), [(ids(5, 2, 3), ROWS)], ""),
        "rows by position": (lambda x, y: assigned(x, [-1, 0], y), [((5, 3), ROWS), ((2, 3), WHOLE)], ""),
        "dims apart": (
            lambda x, y: assigned(x, (torch.tensor([1, 0]), slice(None), torch.tensor([2, 3])), y),
            [((2, 5, 4), COLUMNS), ((2, 5), COLUMNS)],
            "",
        ),
        "accumulating": (lambda x, y: x.index_put((ids(2, 6),), y, True), [((2, 3), ROWS), ((6, 3), None)], ""),
        "into a pending sum": (lambda x: assigned(x, [1], 3.0), [((3, 2), PENDING)], "all_reduce"),
        "routing": (lambda x, m: assigned(x, m, x[m].sin()), [((7, 2), ROWS), (KEPT, ROWS)], "sizes sizes"),
        "masked_scatter": (lambda x, y: x.masked_scatter(KEPT[:, None], y), [((7, 2), ROWS), ((4, 2), None)], "sizes"),
        "slice_scatter": (lambda x, y: x.slice_scatter(y, 0, 1, 4), [((5, 2), ROWS), ((3, 2), None)], ""),
    }
)


@pytest.mark.parametrize("op", [lambda x: x[[8]], lambda x: assigned(x, [-9], 0.0)], ids=["read", "write"])
def test_a_position_that_no_rank_holds_is_an_error(op):
    with pytest.raises(sw.RankError, match="out of range"):
        sw.simulate(lambda rank: op(sw.ones(8, 2, device_mesh=sw.make_mesh(dp=2), placements=[ROWS])), ranks=2)


def test_a_mask_beside_positions():
    def read_and_write(x):
        return x[KEPT, [0, 2, 1]], assigned(x, (KEPT, [0, 2, 1]), 5.0)

    assert_matches(read_and_write, [values(7, 3, 2)], [sw.Shard(2)], ops=[])
