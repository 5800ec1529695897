"""A stand-in for CUDA: it makes `device="cuda"` work in a CPU build of PyTorch. It is no GPU.

It has real values, PyTorch's error when devices mix, autograd's device threads and CUDA's autocast lists, and it counts
kernels, bytes and host syncs. It has no streams, so it cannot show a race, and its times mean nothing.

It cannot be taken out of a process again. `environment` has a new process, and all that it starts, install it. By hand:

    STAND_IN_GPUS=2 PYTHONPATH=tests/cuda/stand_in/site:. shardwise train --steps 3
"""

import os
import sys
from pathlib import Path

from tests.cuda.stand_in import backend

GPUS = int(os.environ.get("STAND_IN_GPUS", 0))  # at most 4; none outside the stand-in


def environment(gpus):
    """The environment variables for a process with this many stand-in GPUs."""
    here = Path(__file__).parent
    paths = [here / "site", here.parents[2], *filter(None, [os.environ.get("PYTHONPATH")])]
    return {**os.environ, "STAND_IN_GPUS": str(gpus), "PYTHONPATH": os.pathsep.join(map(str, paths))}


def install():
    assert "torch" not in sys.modules, "PyTorch looks for CUDA only once, so the stand-in must be loaded first."
    backend.library()

    from tests.cuda.stand_in import devices, fused, nccl

    devices.install(GPUS)
    fused.install()
    nccl.install()
