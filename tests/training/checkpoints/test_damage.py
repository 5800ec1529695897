"""A bad checkpoint is refused by name on every rank and changes nothing, and a failed save loses nothing."""

import copy
import errno
import fcntl
import hashlib
import json
import os
import pickle
import random
import signal
import subprocess
import sys

import pytest
import torch
from torch import nn, optim

import shardwise as sw
from shardwise.training.checkpoints.manifest import MANIFEST
from tests.training.checkpoints.small import Small, assert_equal, on_mesh, placed, save_trained, weights_of


def refusal(folder, make_model=Small, make_optimizer=optim.AdamW, mesh="fsdp=2"):
    def run():
        model = placed(make_model(seed=1), mesh)
        optimizer = make_optimizer(model.parameters(), lr=0.5)
        before = weights_of(model), torch.get_rng_state()
        with pytest.raises(sw.CheckpointError) as caught:
            sw.load(folder, model, optimizer)
        assert_equal((weights_of(model), torch.get_rng_state()), before)
        assert not optimizer.state and optimizer.param_groups[0]["lr"] == 0.5
        return str(caught.value)

    (message,) = set(on_mesh(mesh, run))
    return message


def edit_manifest(folder, change, checksum=False):
    manifest = json.loads((folder / MANIFEST).read_text())
    change(manifest)
    if checksum:
        manifest["sha256"] = "0" * 64
        manifest["sha256"] = hashlib.sha256(json.dumps(manifest).encode()).hexdigest()
    (folder / MANIFEST).write_text(json.dumps(manifest))


def loaded(folder):
    model = Small(seed=9)
    return sw.load(folder, model, optim.AdamW(model.parameters())), weights_of(model)


def test_any_damaged_byte(tmp_path):
    save_trained(tmp_path)
    chance = random.Random(0)
    for path in sorted(tmp_path.iterdir()):
        good = path.read_bytes()
        for place in [0, 9, len(good) - 1, *chance.sample(range(len(good)), 25)]:
            path.write_bytes(good[:place] + bytes([good[place] ^ 1 << chance.randrange(8)]) + good[place + 1 :])
            assert f"{path.name} is damaged" in refusal(tmp_path, mesh="fsdp=2" if place == 9 else None)
        path.write_bytes(good[:-1])
        assert f"{path.name} is damaged" in refusal(tmp_path)
        path.unlink()
        assert f"{path.name} is missing" in refusal(tmp_path)
        path.write_bytes(good)
    assert "no such folder" in refusal(tmp_path / "nowhere")


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda manifest: manifest.update(version=2), "version 2 is newer"),
        (lambda manifest: manifest["files"][1].update(name="../other.safetensors"), "leaves the folder"),
        (lambda manifest: manifest["files"][1].update(name="/other.safetensors"), "leaves the folder"),
        (lambda manifest: manifest["tensors"]["model/shift"]["boxes"].clear(), "do not cover shift"),
        (lambda manifest: manifest["tensors"]["model/shift"].update(dtype="float32"), "does not hold model/shift"),
        (lambda manifest: manifest["tensors"]["model/shift"].update(dtype="load"), "dtype 'load'"),
        (lambda manifest: manifest.pop("random"), "random"),
    ],
)
def test_a_wrong_manifest_with_a_right_checksum(tmp_path, change, cause):
    save_trained(tmp_path)
    edit_manifest(tmp_path, change, checksum=True)
    assert cause in refusal(tmp_path)


def test_a_link_that_leaves_the_folder(tmp_path):
    save_trained(tmp_path / "checkpoint")
    path = next(tmp_path.glob("checkpoint/*.safetensors"))
    path.symlink_to(path.rename(tmp_path / "elsewhere"))
    assert "leaves the folder" in refusal(tmp_path / "checkpoint")


def test_another_model_or_optimizer(tmp_path):
    def changed(name, value):
        def make(seed):
            model = Small(seed)
            setattr(model, name, copy.deepcopy(value))
            return model

        return make

    save_trained(tmp_path)
    last_stage_differs = changed("blocks", nn.ModuleList([Small().blocks[0], nn.Sequential(nn.Linear(4, 5))]))
    assert "blocks.1.0.weight has shape [4, 4] in the checkpoint, but [5, 4]" in refusal(
        tmp_path, last_stage_differs, mesh="pp=2"
    )
    assert "more.weight is missing" in refusal(tmp_path, changed("more", nn.Linear(1, 1)))
    assert "shift is not in the model" in refusal(tmp_path, changed("shift", None))
    assert "AdamW, not of SGD" in refusal(tmp_path, make_optimizer=optim.SGD)
    assert "state for scale" in refusal(tmp_path, make_optimizer=lambda all, lr: optim.AdamW(list(all)[1:], lr))
    sw.save(tmp_path, Small())
    assert "saved without an optimizer" in refusal(tmp_path)
    sw.save(tmp_path, changed("head", nn.Linear(4, 7, bias=False))(seed=0))
    assert "tied in the model" in refusal(tmp_path)
    model = Small()
    sw.save(tmp_path, model, optim.AdamW([{"params": each, "lr": each.ndim} for each in model.parameters()]))
    assert "different settings" in refusal(tmp_path)


def test_an_optimizer_of_another_model(tmp_path):
    def run():
        with pytest.raises(ValueError, match="that is not the model's"):
            sw.save(tmp_path, placed(Small(), "dp=2"), optim.AdamW(Small().parameters()))

    on_mesh("dp=2", run)


def test_nothing_is_unpickled(tmp_path, monkeypatch):
    weights = save_trained(tmp_path)
    for owner, name in [(pickle, "loads"), (pickle, "load"), (pickle, "Unpickler"), (torch, "load")]:
        monkeypatch.delattr(owner, name)
    assert_equal(loaded(tmp_path)[1], weights)


def test_saving_again_deletes_only_its_own_files(tmp_path):
    others = {"model.safetensors", "manifest.json", "shardwise-notes.safetensors", "notes.partial"}
    for name in others:
        (tmp_path / name).write_text("mine")
    save_trained(tmp_path, "fsdp=3")
    save_trained(tmp_path, "fsdp=2")
    names = {path.name for path in tmp_path.iterdir()}
    assert others < names and len(names - others) == 3


@pytest.mark.parametrize("failing", range(6))
def test_a_full_disk(tmp_path, monkeypatch, failing):
    """The syncs are: two data files, the manifest's draft, the folder, and the folder again after the rename."""
    weights, calls, sync = [save_trained(tmp_path, extra=0)], iter(range(9)), os.fsync

    def full(descriptor):
        if next(calls) == failing:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        sync(descriptor)

    def run():
        model = placed(Small(seed=1), "fsdp=2")
        try:
            sw.save(tmp_path, model, optim.AdamW(model.parameters()), 1)
        except sw.CheckpointError as error:
            return str(error)
        return "saved"

    monkeypatch.setattr(os, "fsync", full)
    (message,) = set(on_mesh("fsdp=2", run))
    assert ("saved" if failing == 5 else "No space left") in message
    which = int(failing >= 4)
    assert_equal(loaded(tmp_path), (which, [*weights, weights_of(Small(seed=1))][which]))
    assert len(list(tmp_path.iterdir())) == 3


def test_a_folder_that_is_not_shared_or_is_in_use(tmp_path):
    def run(folder, cause):
        with pytest.raises(sw.CheckpointError, match=cause):
            sw.save(folder, placed(Small(), "dp=2"))

    for name in "01":
        (tmp_path / name).mkdir()
    on_mesh("dp=2", lambda: run(tmp_path / str(sw.rank()), "Every host must see the same"))
    lock = os.open(tmp_path, os.O_RDONLY)
    fcntl.flock(lock, fcntl.LOCK_EX)
    on_mesh("dp=2", lambda: run(tmp_path, "another job is saving"))
    os.close(lock)


def test_a_kill_at_any_moment_leaves_the_old_or_the_new(tmp_path):
    command = [sys.executable, "-m", "tests.training.checkpoints.kills", tmp_path]
    result = subprocess.run(command, capture_output=True, text=True, timeout=240)
    assert result.returncode == 0, result.stderr
    found = json.loads(result.stdout)
    assert len(found) > 25 and found == ["old"] * found.count("old") + ["new"] * found.count("new")
    assert found.count("old") > 10 and found.count("new") > 3


def die_in_save(rank, folder, victim, call):
    model = placed(Small(seed=1), "fsdp=2")
    if rank == victim:
        setattr(os, call, lambda *_: os.kill(os.getpid(), signal.SIGKILL))
    sw.save(folder, model, extra="new")


@pytest.mark.parametrize(("victim", "call"), [(1, "fsync"), (0, "replace")])
def test_one_process_that_dies_in_a_save(tmp_path, victim, call):
    weights = save_trained(tmp_path)
    with pytest.raises(sw.RankError, match="SIGKILL"):
        sw.launch(die_in_save, (tmp_path, victim, call), ranks=2, timeout=60)
    assert_equal(loaded(tmp_path), (None, weights))
