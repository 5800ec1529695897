import collections
import dataclasses

import pytest
import torch

import shardwise as sw
from shardwise.sequence import exchange_batch
from tests.tensor.oracle import values

Pair = collections.namedtuple("Pair", "video labels")


@dataclasses.dataclass(frozen=True)
class Clip:
    video: torch.Tensor
    labels: torch.Tensor


def test_ranks_with_different_numbers_of_samples_and_orders_of_keys():
    video, labels, rows = values(6, 2, 7), torch.arange(6), [slice(0, 3), slice(3, 4), slice(4, 6)]

    def run(rank):
        own = {"video": video[rows[rank]], "text": (labels[rows[rank]], list("abcdef")[rows[rank]]), "fps": 24}
        result = exchange_batch(dict(reversed(own.items())) if rank else own, {"text": None, "video": -1})
        assert torch.equal(result["video"], video.chunk(3, 2)[rank])
        assert torch.equal(result["text"][0], labels)
        assert (result["text"][1], result["fps"]) == (list("abcdef"), 24)

    sw.simulate(run, ranks=3)


@pytest.mark.parametrize("kind", [Pair, Clip, collections.UserDict])
def test_the_structure_is_kept(kind):
    def run(rank):
        batch = kind(video=torch.ones(1, 4), labels=torch.ones(1))
        result = exchange_batch(batch, kind(video=1, labels=None), group=[rank % 2, rank % 2 + 2])
        assert type(result) is kind
        assert [(each["video"] if kind is collections.UserDict else each.video).shape for each in (batch, result)] == [
            (1, 4),
            (2, 2),
        ]

    sw.simulate(run, ranks=4)


@pytest.mark.parametrize(
    ("seq_dims", "message"),
    [
        ({"a": 1}, "has the entries"),
        ({"a": 1, "b": 1, "c": 1}, "has the entries"),
        ({"a": 1, "b": 2}, "dim 2"),
        (0, "dim 0"),
    ],
)
def test_dims_that_do_not_fit_the_batch(seq_dims, message):
    with pytest.raises(ValueError, match=message):
        exchange_batch({"a": torch.ones(2, 3), "b": torch.ones(2, 3)}, seq_dims)


def test_ranks_whose_lengths_differ_are_told_so():
    with pytest.raises(sw.RankError, match="CollectiveError"):
        sw.simulate(lambda rank: exchange_batch(torch.ones(2, 4 + 2 * rank), 1), ranks=2)
