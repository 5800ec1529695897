import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parent.parent / "examples"


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("training_loop.py pp=2", "One device gives the same."),
        ("sharded_tensors.py", "One device gives the same."),
        ("video_diffusion.py", "One device gives the same."),
        pytest.param("wan_fine_tuning.py", "One device gives the same.", marks=pytest.mark.slow),
        ("-m shardwise run -n 2 ddp_backend.py", "One device gives the same."),
        ("-m pytest -q -p no:cacheprovider test_with_simulate.py", "5 passed"),
    ],
)
def test_example(command, expected):
    done = subprocess.run([sys.executable, *command.split()], cwd=EXAMPLES, capture_output=True, text=True, timeout=200)
    assert done.returncode == 0, done.stdout + done.stderr
    assert expected in done.stdout
