"""Against a stand-in. The folder's own server needs `openenv`, so the peer tests run that."""

import re
from pathlib import Path

from aiohttp import web

from orchestrator import Orchestrator, Reply
from orchestrator.testing import SimulatedEnvironment, SimulatedModel

JOB = Path(__file__).parents[2] / "configs/openenv-tools/job.yaml"


class Letters(SimulatedEnvironment):
    async def _schema(self, _):
        fields = {"type": {"const": "call_tool"}, "tool_name": {}, "arguments": {}}
        return web.json_response({"action": {"properties": fields}})

    def _reset(self, game, seed):
        return {"type": "observation", "data": {"observation": {}}}

    def _step(self, game, action):
        if action["type"] == "list_tools":
            seen = {"tools": [{"name": "count_letter", "description": "", "input_schema": {}}]}
        else:
            text = str(action["arguments"]["word"].count(action["arguments"]["letter"]))
            seen = {"result": {"content": [{"type": "text", "text": text}], "is_error": False}}
        return {"type": "observation", "data": {"observation": seen, "reward": None, "done": False}}


def counter(messages):
    if messages[-1]["role"] == "tool":
        return messages[-1]["content"]
    arguments = re.search(r"(?P<letter>\w) occur in (?P<word>\w+)", messages[-1]["content"]).groupdict()
    return Reply(tool_calls=[{"function": {"name": "count_letter", "arguments": arguments}}])


async def run(out, **overrides):
    async with SimulatedModel(counter) as model, Letters() as letters:
        overrides |= {"policy.base_url": model.base_url, "environment.url": letters.url}
        return await Orchestrator.from_config(JOB, out=out, overrides=overrides).run()


async def test_a_model_that_uses_the_tool_gets_every_answer(tmp_path):
    summary = await run(tmp_path)
    assert (summary.ok, summary.scored, summary.mean_reward) == (True, 8, 1)


async def test_without_its_grader_the_job_says_to_add_one(tmp_path):
    summary = await run(tmp_path, graders=[])
    (failure,) = summary.failures
    assert (summary.mean_reward, failure.kind, failure.count) == (None, "no_reward", 8)
    assert "add a grader" in failure.example
