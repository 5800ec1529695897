import sys
import threading
import time

import pytest
import torch

import shardwise as sw
from tests.training import small

saving = sys.modules[sw.save.__module__]


def weights_in(folder):
    model = small.seeded(small.Tagger)
    return sw.load(folder, model), dict(model.state_dict())


@pytest.fixture
def gate(monkeypatch):
    """Files are written only while this is set. One whose name ends as `gate.failing` says cannot be."""
    gate, write = threading.Event(), saving.write_tensors
    gate.failing = "nothing"

    def gated(path, *args):
        assert gate.wait(30)
        if path.stem.endswith(gate.failing):
            raise OSError("No space left on device")
        return write(path, *args)

    monkeypatch.setattr(saving, "write_tensors", gated)
    return gate


def test_it_saves_the_state_of_the_call_and_commits_unasked(tmp_path, gate):
    def save(rank, model):
        model = sw.parallelize(model, sw.make_mesh(fsdp=2))
        gate.set()
        sw.save(tmp_path, model, extra="old")
        gate.clear()
        handle = sw.save(tmp_path, model, extra="new", background=True)
        for parameter in model.parameters():
            parameter.data.zero_()
        sw.collectives.barrier()
        if rank == 0:
            assert weights_in(tmp_path)[0] == "old"
            gate.set()
            deadline = time.monotonic() + 30
            while weights_in(tmp_path)[0] != "new":
                assert time.monotonic() < deadline
        handle.wait()

    model = small.seeded(small.Tagger)
    sw.simulate(save, (model,), ranks=2)
    torch.testing.assert_close(weights_in(tmp_path)[1], dict(model.state_dict()))
    assert len(list(tmp_path.iterdir())) == 3


@pytest.mark.parametrize("noticed_by", ["wait", "save", "the end"])
def test_a_failure_is_never_lost_and_leaves_the_old_checkpoint(tmp_path, gate, noticed_by):
    def save(rank, model):
        model = sw.parallelize(model, sw.make_mesh(pp=2))
        sw.save(tmp_path, model, extra="old")
        gate.failing = "-1"
        handle = sw.save(tmp_path, model, extra="new", background=True)
        if noticed_by != "the end":
            handle.wait() if noticed_by == "wait" else sw.save(tmp_path / "next", model)

    gate.set()
    with pytest.raises(sw.RankError, match=r"on rank 1\): No space left"):
        sw.simulate(save, (small.seeded(small.Tagger),), ranks=2)
    assert weights_in(tmp_path)[0] == "old"
