"""Every token that was paid for counts against a budget, also after a restart."""

import asyncio
import contextlib
import random
import signal

import pytest

from orchestrator import Orchestrator, Reply, StopRun
from orchestrator.analysis.summary import summarise
from orchestrator.errors import ConfigError
from orchestrator.ledger import files
from support import Scripted, completion, sums, wait_until


def stored_tokens(folder):
    with contextlib.suppress(ConfigError), files.reading(folder) as db:
        return summarise(db).prompt_tokens


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_an_interrupted_episode_still_counts(cli, out, number):
    hanging = True

    async def answer(body):
        while hanging and len(body["messages"]) > 1:
            await asyncio.sleep(0.01)
        return completion(usage={"prompt_tokens": 100, "completion_tokens": 1})

    with Scripted(answer) as server:
        tasks = [task | {"follow_ups": ["Sure?"]} for task in sums(2)]
        cli.job(tasks, policy=server.policy(), concurrency=1, grace_s=0)
        process = cli.start()
        wait_until(lambda: len(server.bodies) == 2 and (number == signal.SIGINT or stored_tokens(out)))
        process.send_signal(number)
        process.wait()
        hanging = False
        assert "101 of 100 tokens" in cli.run("--set", "budget.tokens=100", status=1).stderr
        assert "500 prompt, 5 completion" in cli.run().stdout


def test_a_cost_budget_stops_on_earlier_tokens_without_a_price(out):
    async def policy(messages):
        return Reply("1", prompt_tokens=1000)

    def run(*names, **more):
        job = {"tasks": sums(2), "policy": policy, "graders": "numeric"}
        variants = {name: {"max_turns": ord(name)} for name in names}
        return Orchestrator(out=out, variants=variants, **job, **more).run_sync()

    run("a")
    priced = {"prices": {"default": {"prompt": 1000, "completion": 0}}, "budget": {"cost": 9}}
    with pytest.raises(StopRun, match="variant a had no price"):
        run("b", **priced)
    assert run("a", "b", **priced).cost == 4


@pytest.mark.parametrize("concurrency", [1, 7, 64])
async def test_a_sweep_exceeds_its_budget_by_no_more_than_the_rollouts_in_flight(out, concurrency):
    rng, calls = random.Random(concurrency), []

    async def policy(messages):
        for _ in range(rng.randrange(4)):
            await asyncio.sleep(0)
        calls.append(1)
        return Reply("1", prompt_tokens=7, completion_tokens=3)

    job = {"sweep": {"max_turns": list(range(1, 21))}, "concurrency": concurrency, "budget": {"tokens": 3000}}
    with pytest.raises(StopRun, match="the budget is spent"):
        await Orchestrator(out=out, tasks=sums(50), policy=policy, graders="numeric", **job).run()
    assert 300 <= len(calls) <= 300 + concurrency
