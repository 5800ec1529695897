"""Kills a job before each call of a save that touches the disk, and prints which checkpoint loads after each kill.

Each job is a fork of this process, with simulated ranks, so that it costs milliseconds and dies at an exact point.
"""

import itertools
import json
import os
import shutil
import signal
import sys
from pathlib import Path

import torch

import shardwise as sw
from tests.training.checkpoints.small import Small, assert_equal, on_mesh, placed, save_trained, weights_of

DISK_CALLS = {"open", "write", "flush", "fsync", "replace", "unlink"}


def save_and_die(folder, point):
    calls = itertools.count()

    def watch(frame, event, function):
        if event == "c_call" and function.__name__ in DISK_CALLS and next(calls) == point:
            os.kill(os.getpid(), signal.SIGKILL)

    def run():
        model = placed(Small(seed=1), "fsdp=2")
        sys.setprofile(watch)
        sw.save(folder, model, extra="new")

    on_mesh("fsdp=2", run)


def main(root):
    torch.set_num_threads(1)
    expected = {"old": save_trained(root / "old", "fsdp=3", extra="old"), "new": weights_of(Small(seed=1))}
    found = []
    for point in itertools.count():
        folder = Path(shutil.copytree(root / "old", root / str(point)))
        if (job := os.fork()) == 0:
            save_and_die(folder, point)
            os._exit(0)
        status = os.waitstatus_to_exitcode(os.waitpid(job, 0)[1])
        model = Small(seed=2)
        found.append(sw.load(folder, model))
        assert_equal(weights_of(model), expected[found[-1]])
        sw.save(folder, model)
        assert len(list(folder.iterdir())) == 2, "the next save clears what the killed one left"
        if status != -signal.SIGKILL:
            assert status == 0
            return found


if __name__ == "__main__":
    print(json.dumps(main(Path(sys.argv[1]))))
