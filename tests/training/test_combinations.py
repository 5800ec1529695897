import pytest
import torch
from safetensors.torch import save_file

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
    assert_processes_match(["dp=3", "pp=3"], 3)


@pytest.mark.parametrize("mesh", ["pp=2,tp=2", "sp=2,pp=2"])
@pytest.mark.parametrize("name", ["llama", "gpt2"])
def test_axes_combine(name, mesh):
    models.assert_matches_one_device(name, mesh, microbatches=2, schedule="zero-bubble", shapes=models.SHAPES[:2])


def test_what_the_files_lack_is_the_first_ranks(tmp_path):
    def load(rank):
        torch.manual_seed(rank)
        model = torch.nn.Linear(2, 2, bias=False)
        model.register_buffer("noise", own := torch.randn(2), persistent=False)
        return own, sw.parallelize(model, sw.make_mesh(dp=2), weights=tmp_path).noise

    save_file({"weight": torch.eye(2)}, tmp_path / "model.safetensors")
    (first, on_first), (second, on_second) = sw.simulate(load, ranks=2)
    assert torch.equal(on_first, first) and torch.equal(on_second, first) and not torch.equal(second, first)
