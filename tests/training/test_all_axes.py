import pytest
import torch

import shardwise as sw
from tests import models


def train_all(rank, cases):
    with sw.record() as log:
        results = [models.train_on_mesh(rank, *case) for case in cases]
    return results, {event.transport for event in log}


def assert_processes_match(meshes, ranks):
    """One launch runs all the cases, since it takes seconds."""
    cases = [(models.build(name), models.batches(name), mesh, {}) for name in ("llama", "gpt2") for mesh in meshes]
    found = sw.launch(train_all, (cases,), ranks=ranks, timeout=120)
    expected = [models.train_plain(model, data) for model, data, _, _ in cases]
    for results, transports in found:
        assert transports == {"shm"}
        torch.testing.assert_close(results, expected, **models.TOLERANCE)


def test_three_processes():
    assert_processes_match(["dp=3", "fsdp=3", "pp=3"], 3)


@pytest.mark.parametrize("mesh", ["pp=2,tp=2", "sp=2,pp=2"])
@pytest.mark.parametrize("name", ["llama", "gpt2"])
def test_axes_combine(name, mesh):
    models.assert_matches_one_device(name, mesh, microbatches=2, schedule="zero-bubble", shapes=models.SHAPES[:2])


@pytest.mark.parametrize("name", ["llama", "gpt2"])
def test_all_five_axes(name):
    models.assert_matches_one_device(name, "dp=2,fsdp=2,tp=2,sp=2,pp=2", config={"layers": 2})
