import pytest
from harness import Job
from spawner import Spawner


@pytest.fixture(scope="session")
def spawner():
    with Spawner() as running:
        yield running


@pytest.fixture(autouse=True)
def _spawn_quickly(spawner, monkeypatch):
    monkeypatch.setattr(Job, "spawn", lambda *arguments: spawner.spawn(*arguments))
