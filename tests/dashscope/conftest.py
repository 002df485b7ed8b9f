from pathlib import Path

import pytest

from support import Scripted, refusal


@pytest.fixture
def fake_instances(monkeypatch):
    monkeypatch.setattr(
        "orchestrator.dashscope.processors.PROGRAM", Path(__file__).with_name("fake_instance.py")
    )
    monkeypatch.setattr("orchestrator.dashscope.processors.require_sdk", lambda: None)


@pytest.fixture
async def idle_model():
    """The model that a rollout function is told about. The engine itself must never call it."""
    async with Scripted(lambda _: refusal(500)) as server:
        yield {"model": "m", "base_url": f"{server.url}/v1"}
    assert server.bodies == []
