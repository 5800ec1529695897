"""A seeded part of the sweep over PyTorch's operator database. `make op-sweep` runs all of it."""

import json
import subprocess
import sys
from pathlib import Path

SWEEP = Path(__file__).parents[2] / "benchmarks" / "op_sweep.py"


def test_a_seeded_part_of_the_sweep_meets_its_targets(tmp_path):
    # Importing the database changes PyTorch's global settings, so it gets a process of its own.
    options = ["--share=0.1", "--samples=1", "--parts=standard,variants", "--verbose", f"--json={tmp_path}/rows.json"]
    done = subprocess.run([sys.executable, SWEEP, *options], capture_output=True, text=True, timeout=280)
    assert done.returncode == 0, done.stdout + done.stderr
    standard, variants = json.loads((tmp_path / "rows.json").read_text())
    assert min(standard["ops"], variants["ops"]) > 50
    assert [row["wrong"] + row["hanging"] for row in (standard, variants)] == [0, 0]
