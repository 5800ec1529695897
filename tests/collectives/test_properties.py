import pytest

import shardwise as sw
from tests.collectives.properties import NAMES, check_all
from tests.collectives.test_objects import pass_round


@pytest.mark.parametrize("ranks", [1, 2, 3, 4, 5])
@pytest.mark.parametrize("name", NAMES)
def test_simulated(name, ranks):
    assert sw.simulate(check_all, (60, [name]), ranks=ranks)[0] == ({"simulated"} if ranks > 1 else set())


def check_everything(rank, cases):
    if sw.world_size() >= 3 and rank < 3:
        pass_round(rank)
    return check_all(rank, cases)


@pytest.mark.parametrize(("transport", "ranks", "cases"), [("shm", 2, 60), ("shm", 5, 60), ("gloo", 5, 24)])
def test_processes(transport, ranks, cases, monkeypatch):
    """The cases draw groups of every size up to `ranks`."""
    monkeypatch.setenv("SHARDWISE_TRANSPORT", transport)
    assert sw.launch(check_everything, (cases,), ranks=ranks)[0] == {transport}
