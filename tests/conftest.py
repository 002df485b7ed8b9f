import pytest
from hypothesis import settings

from support import Command

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
def quick_retries(monkeypatch):
    """Backoff in milliseconds, for engines that run in the test's own process."""
    monkeypatch.setattr("orchestrator.scheduling.limits.BACKOFF_FIRST_S", 0.002)
    monkeypatch.setattr("orchestrator.feedback.dispatcher._POLL_S", 0.01)


@pytest.fixture
def out(tmp_path):
    return tmp_path / "run"


@pytest.fixture
def cli(tmp_path):
    command = Command(tmp_path)
    yield command
    command.kill_all()
