import copy

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import shardwise as sw
from shardwise.training import inventory, state
from shardwise.training.checkpoints import load
from shardwise.training.safetensors_files import Stored, list_tensors


def network(seed):
    torch.manual_seed(seed)
    model = nn.Sequential(*(nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)) for _ in range(2)))
    model(torch.randn(5, 4))
    return model


def wrapped(model, wrap=checkpoint_wrapper):
    return nn.Sequential(*map(wrap, copy.deepcopy(model)))


@pytest.mark.parametrize("wrap", [checkpoint_wrapper, pytest.param(torch.compile, marks=pytest.mark.slow)])
def test_wrappers_names_stay_out(wrap, tmp_path):
    def run(rank, model):
        sw.parallelize(model, sw.make_mesh(fsdp=2))
        sw.save(tmp_path, wrap(model))
        model.save_pretrained(tmp_path)
        return model.full_state_dict()

    source, target = network(0), network(1)
    found = sw.simulate(lambda rank: run(rank, wrapped(source, wrap)), ranks=2)[0]
    sw.load(tmp_path, target)
    exported = {name: each.read() for name, each in list_tensors(tmp_path / "model.safetensors").items()}
    for each in (found, target.state_dict(), exported):
        torch.testing.assert_close(dict(each), dict(source.state_dict()))


def test_a_checkpoint_with_wrappers_names_and_without_their_buffers_loads(tmp_path, monkeypatch):
    source, target = wrapped(network(0)), network(1)
    optimizer, fresh = (torch.optim.SGD(each.parameters(), momentum=0.5) for each in (source, target))
    source(torch.randn(5, 4)).square().sum().backward()
    optimizer.step()
    with monkeypatch.context() as patch:  # which is how the first release saved
        for module in (inventory, state):
            patch.setattr(module, "without_wrappers", lambda name: name)
        sw.save(tmp_path, source, optimizer)
    with pytest.warns(UserWarning, match="earlier release did not save the buffers"):
        sw.load(tmp_path, target, fresh)
    torch.testing.assert_close(list(target.parameters()), list(source.parameters()))
    torch.testing.assert_close(fresh.state_dict()["state"], optimizer.state_dict()["state"])


def test_a_load_that_meets_a_save_gets_one_checkpoint_whole(tmp_path, monkeypatch):
    old, new, target, check = network(0), network(1), network(2), load.check_contents
    sw.save(tmp_path, old)
    monkeypatch.setattr(load, "check_contents", lambda *args: (sw.save(tmp_path, new), check(*args)))
    sw.load(tmp_path, target)
    torch.testing.assert_close(target.state_dict(), old.state_dict())


class Picky(nn.Linear):
    def get_extra_state(self):
        return self.version

    def set_extra_state(self, state):
        if state != self.version:
            raise ValueError("another version")


@pytest.mark.parametrize("fault", ["disk", "extra state"])
def test_a_load_that_fails_late_changes_nothing(fault, tmp_path, monkeypatch):
    def read_into(stored, out, box):
        read(stored, out, box)
        if out.ndim == 2:
            raise OSError("the disk has failed")

    source, target, read = Picky(3, 3), Picky(3, 3), Stored.read_into
    source.version, target.version = 1, 1 if fault == "disk" else 2
    sw.save(tmp_path, source)
    before = copy.deepcopy(list(target.parameters()))
    if fault == "disk":
        monkeypatch.setattr(Stored, "read_into", read_into)
    with pytest.raises((sw.CheckpointError, ValueError), match=r"disk has failed|another version"):
        sw.load(tmp_path, target)
    torch.testing.assert_close(list(target.parameters()), before)
