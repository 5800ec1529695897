"""Every loss is the one-device loss, for unequal and empty pieces, with one call."""

import pytest
import torch
from torch.nn import functional as F

import shardwise as sw
from shardwise.tensor.rules.loss import watching_losses
from tests.tensor.oracle import assert_matches, grid, values
from tests.tensor.rules.cases import COLUMNS, ROWS, ids, table

UNEQUAL = sw.Shard(0, [5, 0, 2])
CLASSES, SIGNS, WEIGHTS = ids(4, 7), ids(2, 7) * 2 - 1, values(7, 4).exp()
IGNORED = CLASSES.masked_fill(torch.arange(7) > 4, -100)  # all of the last rank's

# Each takes scores and targets of 7 rows and 4 columns. Beside it stands what its mean divides by.
LOSSES = {
    "mse": (F.mse_loss, 28),
    "l1": (F.l1_loss, 28),
    "weighted mse": (lambda x, y, **how: F.mse_loss(x, y, weight=WEIGHTS, **how), WEIGHTS.sum()),
    "weighted l1": (lambda x, y, **how: F.l1_loss(x, y, weight=WEIGHTS, **how), WEIGHTS.sum()),
    "weighted huber": (lambda x, y, **how: F.huber_loss(x, y, weight=WEIGHTS, **how), 28),
    "smooth_l1": (F.smooth_l1_loss, 28),
    "poisson": (F.poisson_nll_loss, 28),
    "gaussian": (lambda x, y, **how: F.gaussian_nll_loss(x, y, 0.5, **how), 28),
    "bce": (lambda x, y, **how: F.binary_cross_entropy(x.sigmoid(), y.sigmoid(), **how), 28),
    "bce with logits": (lambda x, y, **how: F.binary_cross_entropy_with_logits(x, y, pos_weight=WEIGHTS[0], **how), 28),
    "soft margin": (lambda x, y, **how: F.soft_margin_loss(x, y.detach().sign(), **how), 28),
    "multilabel soft margin": (F.multilabel_soft_margin_loss, 7),
    "multi margin": (lambda x, y, **how: F.multi_margin_loss(x, CLASSES, **how), 7),
    "ranking": (lambda x, y, **how: F.margin_ranking_loss(x[:, 0], y[:, 0], SIGNS, **how), 7),
    "cosine": (lambda x, y, **how: F.cosine_embedding_loss(x, y, SIGNS, **how), 7),
    "triplet": (lambda x, y, **how: F.triplet_margin_loss(x, y, x * y, **how), 7),
    "probabilities": (lambda x, y, **how: F.cross_entropy(x, y.softmax(1), **how), 7),
    "ignored targets": (lambda x, y, **how: F.cross_entropy(x, IGNORED, label_smoothing=0.1, **how), 5),
    "class weights": (lambda x, y, **how: F.nll_loss(x, CLASSES, WEIGHTS[0], **how), WEIGHTS[0][CLASSES].sum()),
    "ctc": (lambda x, y, **how: F.ctc_loss(x.expand(3, 7, 4), ids(3, 7, 2) + 1, [3] * 7, [1, 2] * 3 + [1], **how), 7),
}


@pytest.mark.parametrize("name", LOSSES)
def test_losses_on_unequal_rows(name):
    loss, count = LOSSES[name]

    def every_reduction(x, y):
        with watching_losses() as seen:
            mean = loss(x, y, reduction="mean")
        if isinstance(x, sw.DTensor):
            assert seen[-1].result is mean
            assert float(seen[-1].count) == pytest.approx(float(count))
        return mean, loss(x, y, reduction="sum"), loss(x, y, reduction="none")

    calls = assert_matches(every_reduction, [values(7, 4), values(7, 4, seed=1)], [UNEQUAL, UNEQUAL])
    assert [call.op for call in calls] == ["all_reduce"] * 2


def test_batchmean_divides_by_the_whole_batch():
    def on_rank(rank):
        x = sw.distribute_tensor(values(7, 4).log_softmax(1), grid(3), [UNEQUAL])
        with watching_losses() as seen:
            return F.kl_div(x, WEIGHTS, reduction="batchmean").item(), seen[-1].count

    expected = F.kl_div(values(7, 4).log_softmax(1), WEIGHTS, reduction="batchmean").item()
    assert sw.simulate(on_rank, ranks=3) == [(pytest.approx(expected), 7)] * 3


test_cut_classes = table(
    {
        "cross entropy": (
            lambda x: F.cross_entropy(x, IGNORED, WEIGHTS[0], label_smoothing=0.2),
            [((7, 4), COLUMNS)],
            "all_reduce " * 4,
        ),
        "nll": (F.nll_loss, [((7, 4), COLUMNS), (CLASSES, None)], "all_reduce"),
        "images": (F.cross_entropy, [((2, 4, 3), ROWS), (ids(4, 2, 3), ROWS)], "all_reduce"),
    }
)
