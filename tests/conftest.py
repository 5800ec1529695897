import re
import sys
from pathlib import Path

import pytest

from shardwise._torch import onednn, settings

TESTS = Path(__file__).parent
SETTINGS = settings.PER_THREAD | settings.PROCESS_WIDE
VALIDATION = "Distribution._validate_args"


def dynamo_has_run():
    frames = sys.modules.get("torch._dynamo.eval_frame")
    return frames is not None and frames.TorchPatcher.patch.cache_info().currsize > 0


@pytest.fixture(autouse=True)
def no_leaked_settings():
    """Fails the test that leaves a setting of PyTorch changed, and not a later one that depends on it."""
    before, had_run = settings.read(SETTINGS), dynamo_has_run()
    yield
    if dynamo_has_run() and not had_run:  # PyTorch itself turns this off, in whichever test compiles first
        settings.write({VALIDATION: SETTINGS[VALIDATION]}, [before[list(SETTINGS).index(VALIDATION)]])
    after = settings.read(SETTINGS)
    settings.write(SETTINGS, before)
    leaks = [f"{name}: {old} -> {new}" for name, old, new in zip(SETTINGS, before, after, strict=True) if old != new]
    if leaks:
        pytest.fail(f"The test left settings of PyTorch changed. {'; '.join(leaks)}", pytrace=False)


@pytest.fixture(autouse=True)
def fusing_small_batches(no_leaked_settings, monkeypatch):
    """The tests' batches are tiny, but their heads are to go the way of real ones."""
    monkeypatch.setattr("shardwise.tensor.lazy_logits._FEWEST_LOGITS", 0)


@pytest.fixture
def onednn_calls(monkeypatch):
    """Gives oneDNN the float32 products of every size, on any processor, and lists their sizes."""
    calls, kernel = [], onednn._kernel

    def listed(left, right, *others):
        calls.append((*left.shape, len(right)))
        return kernel(left, right, *others)

    for name, value in {"IS_QUICKER": True, "_SMALLEST_PRODUCT": 1, "_SHORTEST_SIDE": 1, "_kernel": listed}.items():
        monkeypatch.setattr(onednn, name, value)
    monkeypatch.setattr("shardwise.tensor.rules.contraction.SMALLEST_WEIGHT", 1)
    return calls


@pytest.hookimpl(tryfirst=True)  # before -m and -k deselect
def pytest_collection_modifyitems(config, items):
    """Marks the tests in slow.txt, and notes the lines of it that match none."""
    whole_files = not config.getoption("lf", False) and not any("::" in arg for arg in config.args)
    config.stale_slow_patterns = []
    for line in (TESTS / "slow.txt").read_text().splitlines():
        if line and not line.startswith("#"):
            file, pattern = line.split("::")
            path, regex = TESTS / file, re.compile(re.escape(pattern).replace(r"\*", ".*"))
            tests = [item for item in items if item.path == path]
            slow = [item for item in tests if regex.fullmatch(item.name)]
            for item in slow:
                item.add_marker(pytest.mark.slow)
            if not path.exists() or (whole_files and tests and not slow):
                config.stale_slow_patterns.append(line)
