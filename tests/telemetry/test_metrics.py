import re

import aiohttp
import pytest
from prometheus_client.parser import text_string_to_metric_families

from orchestrator import ConfigError, Orchestrator
from orchestrator.testing import SimulatedEnvironment, SimulatedModel, SimulatedReceiver
from support import ROOT, adder, sums, unused_port

pytestmark = pytest.mark.usefixtures("quick_retries")


async def scrape(port, **headers):
    async with aiohttp.request("GET", f"http://127.0.0.1:{port}/metrics", headers=headers) as response:
        return response.status, await response.text()


async def test_the_metrics_agree_with_what_the_services_saw(out):
    port = unused_port()
    async with (
        SimulatedModel(fault_rate=0.1) as model,
        SimulatedEnvironment(slots=4) as environment,
        SimulatedReceiver() as receiver,
        Orchestrator(
            out=out,
            tasks=[{"id": f"task-{n}"} for n in range(20)],
            policy={"base_url": model.base_url, "model": "m"},
            environment={"type": "openenv", "url": environment.url},
            feedback={"type": "webhook", "url": receiver.url},
            metrics={"port": port},
        ) as engine,
    ):
        summary = await engine.run()
        _, text = await scrape(port)
    families = list(text_string_to_metric_families(text))

    def value(metric, **labels):
        samples = [s for f in families for s in f.samples if s.name == f"rollout_{metric}"]
        found = [s.value for s in samples if labels.items() <= s.labels.items()]
        assert found, (metric, labels)
        return sum(found)

    assert (
        value("planned")
        == value("finished", status="scored")
        == value("reward_count")
        == value("reward_sum")
        == 20
    )
    assert value("stage_completed_total", stage="policy") == model.answers
    assert value("stage_errors_total", stage="policy") == model.calls - model.answers > 0
    assert value("stage_retries_total", stage="policy") == model.calls - model.answers
    assert value("stage_completed_total", stage="feedback") == len(receiver.events) == 40
    assert value("tokens_total", kind="completion") == summary.completion_tokens > 0
    assert value("stage_throttled_seconds_total", stage="sessions") > 0
    assert value("feedback_pending") == value("feedback_oldest_age_seconds") == 0
    for stage in ("scheduler", "sessions", "environment", "policy", "grading", "ledger", "feedback"):
        assert value("stage_duration_seconds_count", stage=stage) > 0
        assert value("stage_queued", stage=stage) == 0
        assert stage == "sessions" or value("stage_in_flight", stage=stage) == 0
    assert "task-" not in text, "no label holds an id"
    documented = set(
        re.findall(r"^\| `(rollout_\w+)`", (ROOT / "docs/monitoring.md").read_text(), re.MULTILINE)
    )
    assert set(re.findall(r"# TYPE (rollout_\w+)", text)) == documented


async def test_a_token_guards_the_metrics_and_a_taken_port_is_explained(tmp_path, monkeypatch):
    monkeypatch.setenv("METRICS_TOKEN", "open-sesame")
    metrics = {"port": unused_port(), "token_env": "METRICS_TOKEN"}
    job = {"tasks": sums(1), "policy": adder, "graders": "numeric", "metrics": metrics}
    async with Orchestrator(out=tmp_path / "a", **job):
        assert (await scrape(metrics["port"]))[0] == 401
        assert (await scrape(metrics["port"], Authorization="Bearer open-sesame"))[0] == 200
        with pytest.raises(ConfigError, match=r"Choose another metrics\.port"):
            await Orchestrator(out=tmp_path / "b", **job).run()
