"""The tools environment through the engine, and the examples in docs/tools.md."""

import json
import re
import shutil
from pathlib import Path

import pytest

from orchestrator import ConfigError, Orchestrator, Refused, RetryLater, read_rollouts
from orchestrator.environments.tools.calls import MAX_CALLS
from orchestrator.environments.tools.config import ToolsConfig
from orchestrator.testing import SimulatedModel

PAGE = (Path(__file__).parents[3] / "docs/tools.md").read_text()
UNITS, JOB, OFFER, GRADERS = re.findall(r"```\w+\n(.*?)```", PAGE, re.DOTALL)


@pytest.fixture
def folder(tmp_path):
    (folder := tmp_path / "job").mkdir()
    for name, text in (("units.py", UNITS), ("job.yaml", JOB), ("graders.py", GRADERS)):
        (folder / name).write_text(text)
    return folder


async def test_the_pages_job_with_a_model_that_fumbles_a_call(folder, calls):
    prompts = []

    def reply(messages):
        prompts.append(messages)
        if len(messages) == 1:
            return calls(("convert", '{"metres": 1'), ("convert", {"metres": 100}))
        return f"It is {messages[-1]['content']}."

    graders = ["numeric", "graders.py:clean_calls"]
    async with SimulatedModel(reply) as model:
        overrides = {"policy.base_url": model.base_url, "graders": graders}
        await Orchestrator.from_config(folder / "job.yaml", out=folder / "run", overrides=overrides).run()

    (rollout,) = read_rollouts(folder / "run")
    assert {name: score.value for name, score in rollout.scores.items()} == {"numeric": 1, "clean_calls": 0.5}
    assert rollout.trajectory.tools == [json.loads(OFFER)]
    assert rollout.trajectory.messages[1]["tool_calls"][0]["function"]["arguments"] == '{"metres": 1'
    assert prompts[1][1]["tool_calls"][0]["function"]["arguments"] == "{}"
    assert "not valid JSON" in prompts[1][2]["content"]


async def test_a_moved_job_resumes_and_a_changed_one_does_not(folder):
    def run(where, **overrides):
        overrides["policy"] = "simulated"
        return Orchestrator.from_config(where / "job.yaml", out=where / "run", overrides=overrides).run()

    await run(folder)
    moved = shutil.move(folder, folder.with_name("moved"))
    assert (await run(moved, rollouts_per_task=2)).scored == 2
    with pytest.raises(ConfigError, match=r"environment\.call_timeout_s was unset"):
        await run(moved, rollouts_per_task=2, **{"environment.call_timeout_s": 5})


def test_identity_holds_names_only():
    class Search:
        def __call__(self): ...

    identity = ToolsConfig(type="tools", tools=[Search(), "/a/b.py:add", json.loads]).identity()
    assert identity == {"type": "tools", "tools": ["Search", "add", "loads"]}


async def test_a_tools_fault_is_never_a_reward(tmp_path, calls):
    seen = []

    def fetch(what: str):
        seen.append(what)
        if what == "gone":
            raise Refused("the page is gone")
        if len(seen) == 1:
            raise RetryLater("busy")
        return "4"

    def policy(messages, tools=()):
        name = tools[0]["function"]["name"]
        return (
            calls((name, {"what": messages[0]["content"]})) if len(messages) == 1 else messages[-1]["content"]
        )

    await Orchestrator(
        out=tmp_path,
        tasks=[{"id": what, "prompt": what, "answer": 4} for what in ("busy", "gone")],
        policy=policy,
        environment={"type": "tools", "tools": fetch},
        graders="numeric",
        concurrency=1,
    ).run()
    found = {r.task.id: (r.reward, r.error and r.error.message) for r in read_rollouts(tmp_path)}
    assert found == {"busy": (1, None), "gone": (None, "the page is gone")}
    assert sorted(seen) == ["busy", "busy", "gone"]


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        ({"graders": []}, "gives no reward. Add a grader"),
        ({"tasks": [{"answer": 1}]}, "prompt"),
        ({"environment.call_timeout_s": 120}, "call_timeout_s: .* must be below timeout_s"),
        ({"environment.timeout_s": 10}, r"environment\.timeout_s: call_timeout_s \(30\)"),
        ({"environment.tools": ["units"]}, "file.py:name"),
        ({"environment.tools": "units.py:convrt"}, "Did you mean 'convert'"),
    ],
)
async def test_config_errors(folder, overrides, words):
    overrides = overrides | {"policy": "simulated"}
    with pytest.raises(ConfigError, match=words):
        await Orchestrator.from_config(folder / "job.yaml", out=folder / "run", overrides=overrides).run()


def test_the_page_has_every_key_and_limit():
    keys = PAGE.partition("## Keys")[2].partition("##")[0]
    assert set(re.findall(r"^\| `(\w+)` \|", keys, re.MULTILINE)) == set(ToolsConfig.model_fields) - {"type"}
    assert f"reply's {MAX_CALLS}nd" in PAGE
