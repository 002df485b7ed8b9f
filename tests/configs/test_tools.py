import json
import re
from pathlib import Path

from orchestrator import Orchestrator, Reply, read_rollouts
from orchestrator.testing import SimulatedModel

JOB = Path(__file__).parents[2] / "configs/tools/job.yaml"


def shopper(messages):
    question, results = messages[1]["content"], [m["content"] for m in messages if m["role"] == "tool"]
    if results:
        return str(sum(json.loads(r)["kettle"] if "stock" in question else int(r) for r in results))
    wanted = [("price", {"item": item}) for item in re.findall(r"\ba (\w+)", question)]
    wanted = wanted or [("stock", {"warehouse": name}) for name in ("north", "south")]
    return Reply(tool_calls=[{"function": {"name": n, "arguments": json.dumps(a)}} for n, a in wanted])


async def test_a_model_that_uses_the_tools_gets_every_answer(tmp_path):
    async with SimulatedModel(shopper) as model:
        overrides = {"policy.base_url": model.base_url}
        summary = await Orchestrator.from_config(JOB, out=tmp_path, overrides=overrides).run()
    assert (summary.ok, summary.scored, summary.mean_reward) == (True, 12, 1)
    assert {len(rollout.trajectory.turns[0].info["tool_calls"]) for rollout in read_rollouts(tmp_path)} == {2}
