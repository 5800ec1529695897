import pytest

import shardwise as sw
from tests.collectives.properties import NAMES, check_all


@pytest.mark.parametrize("ranks", [1, 2, 3, 4, 5])
@pytest.mark.parametrize("name", NAMES)
def test_simulated(name, ranks):
    assert sw.simulate(check_all, (60, [name]), ranks=ranks)[0] == ({"simulated"} if ranks > 1 else set())


@pytest.mark.parametrize("ranks", [2, 3, 5])
def test_shared_memory(ranks):
    assert sw.launch(check_all, (60,), ranks=ranks)[0] == {"shm"}


@pytest.mark.parametrize("ranks", [2, 4])
def test_gloo(ranks, monkeypatch):
    monkeypatch.setenv("SHARDWISE_TRANSPORT", "gloo")
    assert sw.launch(check_all, (30,), ranks=ranks)[0] == {"gloo"}


def test_one_process():
    assert sw.launch(check_all, (30,), ranks=1) == [set()]
