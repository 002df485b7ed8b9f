"""`rollout status` advises only what works on that kind of directory."""

import asyncio

from orchestrator import Orchestrator
from orchestrator.cli.readers import show_status
from support import sums


async def test_work_done_on_demand_is_not_sent_to_rollout_run(out, capsys):
    async def policy(messages):
        if "0 + 1" in messages[0]["content"]:
            raise ValueError("no")
        await asyncio.Future()

    job = {"policy": policy, "graders": ["numeric"], "max_failure_rate": 1, "grace_s": 0}
    async with Orchestrator(out=out, **job) as engine:
        await engine.submit(sums(2)[:1], key="fails")
        await engine.result("fails")
        await engine.submit(sums(2)[1:], key="hangs")
    capsys.readouterr()
    show_status(out, as_json=False)
    said = capsys.readouterr().out
    assert "1 failed, 1 pending" in said and "--status failed" in said
    assert "start the trainer or server" in said
    assert "rollout run" not in said and "--retry-failed" not in said
