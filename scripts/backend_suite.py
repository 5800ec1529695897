"""Runs the CPU tests of PyTorch's `distributed_test` on Gloo and on the shardwise backend, and compares the outcomes.

The tests are chosen as for Gloo, so that those which only Gloo passes count too. Ranks are forked from this process,
which has imported everything once.
"""

import argparse
import multiprocessing
import os
import tempfile
import time
from collections import Counter
from pathlib import Path

RANKS = 3
SECONDS = 100
os.environ.update(BACKEND="gloo", WORLD_SIZE=str(RANKS), OMP_NUM_THREADS="1", CUDA_VISIBLE_DEVICES="")

import torch  # noqa: E402
import torch._dynamo  # noqa: E402  # DistributedDataParallel would import it anew in every rank
from torch.testing._internal import common_distributed, common_utils  # noqa: E402
from torch.testing._internal.distributed import distributed_test  # noqa: E402

import shardwise  # noqa: E402, F401

SKIPPED = {skip.exit_code for skip in common_distributed.TEST_SKIPS.values()}


class Suite(distributed_test.TestDistBackend, distributed_test.DistributedTest._DistTestBase):
    def run_test(self, name, pipe):
        assert torch.distributed.group.WORLD.name() == os.environ["BACKEND"]
        super().run_test(name, pipe)


class AlsoGloo(str):
    """Our backend's name. The tests compare it with the names that they know, and must take Gloo's branch."""

    __hash__ = str.__hash__

    def __eq__(self, other):
        return other == "gloo" or super().__eq__(other)


def run_rank(backend, name, rank, folder, pipe):
    log = os.open(f"{folder}/log", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(log, 1)
    os.dup2(log, 2)
    os.environ["BACKEND"] = backend
    distributed_test.BACKEND = AlsoGloo(backend)
    common_utils.SEED = 1234
    torch.default_generator.seed()  # as in a process of its own
    Suite._run(rank, name, f"{folder}/store", pipe)


def run_test(backend, name):
    """Gives passed, skipped or failed, and the ranks' output."""
    context = multiprocessing.get_context("fork")
    with tempfile.TemporaryDirectory() as folder:
        for part in ("barrier", "test_dir", "init_dir"):
            os.mkdir(f"{folder}/{part}")
        os.environ.update(TEMP_DIR=folder, MASTER_ADDR="127.0.0.1", INIT_METHOD=f"file://{folder}/init_dir/shared")
        pipes = [context.Pipe() for _ in range(RANKS)]
        ranks = [
            context.Process(target=run_rank, args=(backend, name, rank, folder, pipe))
            for rank, (_, pipe) in enumerate(pipes)
        ]
        for process in ranks:
            process.start()
        deadline = time.monotonic() + SECONDS
        while time.monotonic() < deadline and None in (codes := {process.exitcode for process in ranks}):
            if codes - SKIPPED - {0, None}:
                break
            time.sleep(0.02)
        for process in ranks:
            process.kill()
            process.join()
        outcome = "passed" if codes == {0} else "skipped" if codes <= SKIPPED else "failed"
        return outcome, Path(folder, "log").read_text(errors="replace")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="the tests to run; by default all")
    parser.add_argument("--verbose", action="store_true", help="show the output of the tests that fail")
    options = parser.parse_args()
    os.nice(10)
    names = options.names or [name for name in dir(Suite) if name.startswith("test_")]
    totals = {"gloo": Counter(), "shardwise": Counter()}
    for name in names:
        outcomes = {}
        for backend, counter in totals.items():
            skipped = getattr(getattr(Suite, name), "__unittest_skip__", False) or outcomes.get("gloo") == "skipped"
            outcomes[backend], output = ("skipped", "") if skipped else run_test(backend, name)
            counter[outcomes[backend]] += 1
            if options.verbose and outcomes[backend] == "failed":
                print("\n".join(line.partition("] ")[2] or line for line in output.splitlines()[-25:]))
        if "failed" in outcomes.values():
            print(f"{name}: {outcomes['gloo']} on gloo, {outcomes['shardwise']} on shardwise", flush=True)
    print(f"torch {torch.__version__}, {RANKS} ranks, {len(names)} tests")
    for backend, counter in totals.items():
        print(f"{backend:10} {counter['passed']} passed, {counter['failed']} failed, {counter['skipped']} skipped")


if __name__ == "__main__":
    main()
