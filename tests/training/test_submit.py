import asyncio

import pytest

from orchestrator import ConfigError, RetryLater, StopRun, Task
from support import sums, until


async def test_a_trainer_s_own_tasks_come_back_in_order_repeats_included(model):
    rows = [sums(3)[n] for n in (2, 0, 2)]
    async with model.engine(tasks={}) as engine:
        batch = await engine.collect(tasks=rows, policy_version=5, rollouts_per_task=1)
    assert [(r.id, r.policy_version) for r in batch.rollouts] == [
        ("default/t2/0", 5),
        ("default/t0/0", 5),
        ("default/t2/1", 5),
    ]


async def test_rows_are_read_with_the_job_s_columns_and_template(model):
    async with model.engine(tasks={"template": "What is {{ n }} + 1?", "answer": "sum"}) as engine:
        batch = await engine.collect(tasks=[{"n": 4, "sum": 5}], policy_version=0)
    assert [rollout.reward for rollout in batch.rollouts] == [1, 0]


async def test_a_key_makes_a_submission_idempotent(model):
    async with model.engine() as engine:
        fresh = await asyncio.gather(*(engine.submit(sums(2), key="k") for _ in range(5)))
        with pytest.raises(ConfigError, match="'k' was used for other tasks"):
            await engine.submit(sums(3), key="k")
        with pytest.raises(ConfigError, match="nothing is known"):
            await engine.result("other")
        first, second = await asyncio.gather(engine.result("k"), engine.result("k"))
    assert (sum(fresh), first.stats.scored, model.calls.total()) == (1, 4, 4)
    assert first.groups == second.groups


async def test_accepted_work_is_finished_after_a_restart_and_its_context_reaches_the_sink(model):
    events, model.held = [], {0}
    task = Task(id="t", messages=[{"role": "user", "content": "0"}], answer=1, context={"job": "j"})
    async with model.engine(feedback=events.append) as engine:
        await engine.submit([task], key="k")
    model.release.set()
    async with model.engine(feedback=events.append) as engine:
        assert (await engine.result("k")).stats.scored == 2
    assert [event.context for event in events] == [{"job": "j"}] * 4


async def test_withdrawing_cancels_what_runs_and_what_waits(model):
    model.held = {1, 2}
    async with model.engine(concurrency=1) as engine:
        await engine.submit(sums(3), key="k")
        await until(lambda: model.in_flight and model.calls[1])
        await engine.withdraw("k")
        batch = await engine.result("k")
    assert [rollout.status for rollout in batch.rollouts] == ["scored"] * 2 + ["cancelled"] * 4
    assert (model.cancelled, model.calls.total()) == (1, 3)


async def test_a_full_backlog_refuses_new_work_but_not_a_repeat(model):
    model.held = {0}
    async with model.engine({"max_backlog": 3}) as engine:
        await engine.submit(sums(1), key="a")
        assert not await engine.submit(sums(1), key="a")
        with pytest.raises(RetryLater, match="max_backlog"):
            await engine.submit(sums(1), key="b")
        with pytest.raises(ConfigError, match="more than"):
            await engine.submit(sums(2), key="c")
        model.release.set()
        await engine.result("a")
        assert await engine.submit(sums(1), key="b")


async def test_stop_tells_those_who_wait(model):
    model.held = {0}
    async with model.engine(grace_s=0) as engine:
        await engine.submit(sums(1), key="k")
        waiting = asyncio.create_task(engine.result("k"))
        await until(lambda: model.in_flight)
        engine.stop()
        with pytest.raises(StopRun, match="was stopped"):
            await waiting
