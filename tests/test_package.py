import subprocess
import sys

import pytest

import shardwise as sw


def test_importing_only_registers_the_backend():
    program = (
        "import sys, torch, shardwise;"
        "assert 'shardwise' in torch.distributed.Backend.backend_list;"
        "assert not {'shardwise.tensor', 'shardwise.runtime', 'transformers', 'torch._dynamo'} & set(sys.modules);"
        "assert shardwise.world_size() == 1"
    )
    assert subprocess.run([sys.executable, "-c", program], timeout=120).returncode == 0


def test_the_public_names():
    assert dir(sw) == sorted(sw.__all__)
    with pytest.raises(AttributeError, match="no_such_name"):
        sw.no_such_name  # noqa: B018
