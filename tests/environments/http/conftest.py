import pytest
from environments.http.triage import Triage

from orchestrator.scheduling import limits


@pytest.fixture(autouse=True)
def short_backoff(monkeypatch):
    monkeypatch.setattr(limits, "BACKOFF_FIRST_S", 0.01)


@pytest.fixture
async def server():
    async with Triage() as server:
        yield server
