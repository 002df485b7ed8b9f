import pytest

from orchestrator.policies import liveness
from orchestrator.training.updates import restart_watch, weight_updates
from support.updates import Server


@pytest.fixture(autouse=True)
def quick_checks(monkeypatch):
    monkeypatch.setattr(liveness, "CHECK_EVERY_S", 0.05)
    monkeypatch.setattr(restart_watch, "FIRST_CHECK_S", 20)


@pytest.fixture
async def pair(quick_retries, monkeypatch):
    monkeypatch.setattr(weight_updates, "REVIEW_EVERY_S", 0.01)
    async with Server() as first, Server() as second:
        yield first, second
