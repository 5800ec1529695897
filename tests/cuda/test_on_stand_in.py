"""Runs tests in a process that has the stand-in for CUDA."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.cuda import stand_in

ROOT = Path(__file__).parents[2]

pytestmark = pytest.mark.slow


def run(*arguments, gpus=4):
    command = [sys.executable, *arguments]
    done = subprocess.run(command, cwd=ROOT, env=stand_in.environment(gpus), capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def test_the_tests_that_need_a_device():
    run("-m", "pytest", "-q", "tests/cuda/on_device")
