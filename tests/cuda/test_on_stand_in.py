"""Runs tests in a process that has the stand-in for CUDA."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.cuda import stand_in

ROOT = Path(__file__).parents[2]

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]


def run(*arguments, gpus=4):
    command = [sys.executable, *arguments]
    done = subprocess.run(command, cwd=ROOT, env=stand_in.environment(gpus), capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def test_the_tests_that_need_a_device():
    run("-m", "pytest", "-q", "tests/cuda/on_device")


def test_the_manuals_snippets():
    run("-m", "pytest", "-q", "tests/test_docs.py::test_snippet")


def test_a_seeded_part_of_the_op_sweep():
    options = ["--share=0.1", "--samples=1", "--parts=standard", "--timeout=300", "--verbose"]
    run("benchmarks/op_sweep.py", "--device=cuda", *options)


def test_the_gpu_check_with_ranks_that_share_one():
    run("scripts/gpu_check.py", "--small", gpus=1)
