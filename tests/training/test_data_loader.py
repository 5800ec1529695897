import json
import random

import pytest
import torch
from torch.nn.utils.rnn import pad_sequence

import shardwise as sw
from tests.models import ranks_of
from tests.training import small


class Sentences:
    def __init__(self, ragged):
        self.ragged, self.read = ragged, []

    def __len__(self):
        return 11

    def __getitem__(self, index):
        self.read.append(index)
        length = 2 + index % 4 * self.ragged
        return {
            "tokens": torch.randint(11, (length,)),
            "labels": torch.full((length,), (index + random.randrange(3)) % 11),
        }


def padded(samples):
    fills = {"tokens": 0, "labels": -100}
    return {key: pad_sequence([each[key] for each in samples], True, fill) for key, fill in fills.items()}


def curved(output, batch):
    return small.cross_entropy(output, batch).sqrt()


def losses(rank, mesh, ragged, steps, state=None):
    torch.manual_seed(rank)
    on, dataset = sw.make_mesh(mesh), Sentences(ragged)
    loader = sw.DataLoader(dataset, on, batch_size=5, shuffle=True, seed=3, collate_fn=padded if ragged else None)
    if state is not None:
        loader.load_state_dict(json.loads(state))
    model, found = sw.parallelize(small.seeded(small.Tagger), on), []
    while len(found) < steps:
        for batch in loader:
            found.append(model.forward_backward(batch, loss_fn=curved))
            if len(found) == steps:
                break
    return found, json.dumps(loader.state_dict()), dataset.read


@pytest.mark.parametrize("ragged", [False, True])
@pytest.mark.parametrize("mesh", ["dp=3", "fsdp=2,dp=2", "pp=2,fsdp=2"])
def test_a_step_has_the_same_samples_on_every_mesh_and_after_resuming(mesh, ragged):
    ((expected, _, order),) = sw.simulate(losses, ("dp=1", ragged, 5), ranks=1)
    assert sorted(order[:11]) == list(range(11)) and order[11:] != order[:10]
    results = sw.simulate(losses, (mesh, ragged, 3), ranks=ranks_of(mesh))
    torch.testing.assert_close([found for found, _, _ in results], [expected[:3]] * len(results))
    reads = [index for _, _, read in results for index in read]
    assert sorted(reads) == sorted([*range(11)] * (2 if "pp" in mesh else 1))
    (_, state, _), *_ = sw.simulate(losses, (mesh, ragged, 1), ranks=ranks_of(mesh))
    torch.testing.assert_close(sw.simulate(losses, ("dp=2", ragged, 4, state), ranks=2)[0][0], expected[1:])


def test_lengths_and_mistakes():
    def check(rank):
        mesh = sw.make_mesh(dp=1)
        assert [len(batch) for batch in sw.DataLoader(range(7), mesh, batch_size=3)] == [3, 3, 1]
        assert len(sw.DataLoader(range(7), mesh, batch_size=3, drop_last=True)) == 2
        with pytest.raises(TypeError, match="a length and indices"):
            sw.DataLoader(iter([1]), mesh, batch_size=1)
        with pytest.raises(ValueError, match="saved with samples=7"):
            sw.DataLoader(range(8), mesh, batch_size=3).load_state_dict({"samples": 7})

    sw.simulate(check, ranks=1)
