import pytest


@pytest.fixture(autouse=True)
def no_telemetry(monkeypatch):
    """TRL reports each trainer to its makers, unless it runs in CI."""
    monkeypatch.setenv("CI", "1")
