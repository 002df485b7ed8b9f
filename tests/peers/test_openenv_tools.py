"""Tool (MCP) environments on the real `openenv` server."""

import json
import re
from pathlib import Path

import pytest

from orchestrator import Orchestrator, Reply, read_rollouts
from orchestrator.testing import SimulatedModel

pytestmark = pytest.mark.timeout(300)

HERE = Path(__file__).parent
CONFIG = HERE.parents[1] / "configs/openenv-tools"
TASKS = [{"id": n, "prompt": "Open the vault."} for n in range(6)]


@pytest.fixture(scope="module")
def start(serve):
    def start(script, *more):
        return serve(lambda port, installed: [installed("openenv", "venv/bin/python"), script, port, *more])

    return start


@pytest.fixture(scope="module")
def vault(start):
    return start(HERE / "vault_server.py", "CallToolAction")


def calls(*pairs):
    return Reply(tool_calls=[{"function": {"name": name, "arguments": given}} for name, given in pairs])


def burglar(messages):
    if len(messages) == 1:
        mistakes = ("nope", {}), ("unlock", {"code": "x"}), ("unlock", '{"code":'), ("kick", {})
        return calls(*mistakes, ("photo", {}), ("peek", ""))
    return calls(("unlock", {"code": -1}), ("unlock", json.loads(messages[-1]["content"])), ("peek", {}))


def play(job, server, reply, status=0, **keys):
    with SimulatedModel(reply) as model:
        policy = {"base_url": model.base_url, "model": "m"}
        return job.run(
            TASKS, status, policy=policy, environment={"type": "openenv", "url": server.url, **keys}
        )


def test_calls_are_steps_and_errors_are_observations(vault, job):
    rows = play(job, vault, burglar)

    assert [(row["reward"], row["stop_reason"]) for row in rows] == [(0.75, "done")] * 6
    for row in rows:
        first, second = ([call["error"] for call in turn["info"]["tool_calls"]] for turn in row["turns"])
        assert first[0] == "unknown_tool" and first[1] is not None
        assert first[2:] == ["bad_arguments", "exception", None, None]
        assert second == [None, None, "episode_over"]
        assert row["state"]["called"] == "list_tools nope unlock kick photo peek unlock unlock".split()  # noqa: SIM905
        results = [message for message in row["messages"] if message["role"] == "tool"]
        asked = [call["id"] for message in row["messages"] for call in message.get("tool_calls", [])]
        assert [message["tool_call_id"] for message in results] == asked
        assert "valid integer" in results[1]["content"] and "that hurt" in results[3]["content"]
        assert [results[n]["content"] for n in (4, 6, 7)] == ["[image not shown]", "shut", "open"]
        assert "hidden" not in json.dumps(row["messages"])
    offered = {
        t["function"]["name"]: t["function"] for t in next(read_rollouts(job.folder / "run")).trajectory.tools
    }
    assert offered.keys() == {"peek", "unlock", "kick", "photo"}
    assert offered["unlock"]["description"] == "Try a code."
    assert offered["unlock"]["parameters"]["properties"] == {"code": {"type": "integer"}}


def test_an_episode_without_any_reward_points_to_a_grader(vault, job):
    rows = play(job, vault, lambda messages: "I give up.", status=1)
    assert [(row["reward"], row["error"]["kind"]) for row in rows] == [(None, "no_reward")] * 6
    assert "add a grader" in job.log.read_text()


@pytest.mark.parametrize(("action", "keys"), [("ListToolsAction", {}), ("Action", {"tools": True})])
def test_the_other_action_classes_that_take_tool_calls(start, job, action, keys):
    rows = play(job, start(HERE / "vault_server.py", action), burglar, **keys)
    assert [row["reward"] for row in rows] == [0.75] * 6


def test_forcing_tools_on_a_server_without_any_stops_the_run(walk, job):
    assert play(job, walk, burglar, status=1, tools=True) == []
    assert "not a tool environment" in " ".join(job.log.read_text().split())


def test_the_example_job_on_its_own_server(start, tmp_path):
    def counter(messages):
        text = messages[-1]["content"]
        asked = re.search(r"(?P<letter>\w) occur in (?P<word>\w+)", text)
        return calls(("count_letter", asked.groupdict())) if asked else text

    with SimulatedModel(counter) as model:
        overrides = {"policy.base_url": model.base_url, "environment.url": start(CONFIG / "server.py").url}
        summary = Orchestrator.from_config(CONFIG / "job.yaml", out=tmp_path, overrides=overrides).run_sync()
    assert (summary.ok, summary.scored, summary.mean_reward) == (True, 8, 1)
