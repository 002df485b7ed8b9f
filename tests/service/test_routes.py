"""The service through its client, over real sockets."""

import asyncio
import inspect

import msgspec
import numpy as np
import pytest

from orchestrator import ConfigError, Orchestrator, RetryLater, StopRun, Task
from orchestrator.client import Client
from support import Scripted, completion, sums, until, unused_port


async def test_a_batch_is_the_engines_own(service):
    client = await service.start()
    batch = await client.collect(3, policy_version=np.int64(7))
    own = await service.engine.collect(3, policy_version=7, step="7.0")
    assert (batch.step, batch.repeated, own.repeated) == ("7.0", False, True)
    assert batch.groups == own.groups
    assert [(r.reward, r.policy_version) for r in batch.rollouts] == [(1, 7)] * 6
    assert batch.rollouts[0].trajectory.tokens[0].logprobs == [-0.1, None]


async def test_default_steps_are_the_engines_and_a_restarted_trainer_repeats_them(service):
    client = await service.start()
    first = [await client.collect(1, policy_version=version) for version in (0, 0, 1)]
    assert [batch.step for batch in first] == ["0.0", "0.1", "1.0"]
    await client.__aexit__(None, KeyboardInterrupt())
    again = await (await service.client()).collect(1, policy_version=1)
    assert again.repeated and again.groups == first[2].groups


async def test_calls_at_the_same_time_get_a_batch_each(service):
    client = await service.start()
    batches = await asyncio.gather(*(client.collect(2, policy_version=0) for _ in range(3)))
    assert len({rollout.id for batch in batches for rollout in batch.rollouts}) == 12


async def test_own_rows_and_tasks_come_back_in_order(service):
    client = await service.start()
    ready = Task(id="r", messages=[{"role": "user", "content": "41"}], answer=42, context={"to": "x"})
    batch = await client.collect(tasks=iter([*sums(2), ready]), policy_version=0, rollouts_per_task=3)
    assert [(group.task.id, len(group.rollouts)) for group in batch.groups] == [
        ("t0", 3),
        ("t1", 3),
        ("r", 3),
    ]
    assert batch.groups[2].task == ready
    assert (await client.evaluate(policy_version=0)).stats.scored == 16
    assert (await client.evaluate(policy_version=0, tasks=sums(1))).stats.scored == 2


async def test_a_submission_is_played_once_whatever_its_key(service):
    client, key = await service.start(), "a/../b?c=%20 é\n"
    assert sorted(await asyncio.gather(*(client.submit(sums(2), key=key) for _ in range(3)))) == [0, 0, 1]
    assert (await client.result(key)).stats.scored == len(service.model.asked) == 4
    with pytest.raises(ConfigError, match="was used for other tasks"):
        await client.submit(sums(3), key=key)
    with pytest.raises(ConfigError, match="nothing is known under the key 'b'"):
        await client.result("b")
    with pytest.raises(ConfigError, match="nothing is known"):
        await anext(client.stream_result("b"))


async def test_a_stream_gives_each_group_as_it_finishes(service):
    client = await service.start()
    service.model.held = {0}
    await client.submit(sums(2), key="k")
    order = []
    async for index, group in client.stream_result("k"):
        order.append((index, group.task.id))
        service.model.held = set()
    assert order == [(1, "t1"), (0, "t0")]


async def test_cancel_and_withdraw_leave_no_reward(service):
    client = await service.start()
    service.model.held = {0, 1}
    await client.submit(sums(2), key="k", rollouts_per_task=1)
    await until(lambda: len(service.model.asked) == 2)
    work = await client.in_flight()
    assert [(r.id, r.stage) for r in work.rollouts] == [(f"default/t{n}/0", "policy") for n in range(2)]
    assert await client.cancel("default/t0/0")
    assert not await client.cancel("default/none/0")
    async for index, _ in client.stream_result("k"):
        if index == 0:
            assert await client.withdraw("k") == 1
    assert [(r.status, r.reward) for r in (await client.result("k")).rollouts] == [("cancelled", None)] * 2


async def test_pause_waits_for_calls_in_flight_and_resume_states_the_version(service):
    client = await service.start(concurrency=1)
    await client.set_version(3)
    service.model.held = {0}
    await client.submit(sums(2), key="k", rollouts_per_task=1)
    await until(lambda: service.model.asked)
    assert (await service.send("/v1/pause?wait_s=0.01")).status == 202
    service.model.held = set()
    await client.pause()
    await client.set_version(4)
    assert ((await client.health()).status, service.model.asked) == ("paused", [0])
    with pytest.raises(ConfigError, match="paused"):
        await client.collect(1, policy_version=9)
    await client.resume(5)
    assert [rollout.policy_version for rollout in (await client.result("k")).rollouts] == [3, 5]


async def test_a_fault_reaches_callers_and_health_and_the_next_call_goes_on(service):
    client = await service.start()
    service.model.fault = StopRun("the quota is spent", kind="quota")
    with pytest.raises(StopRun, match="the quota is spent") as caught:
        await client.collect(2, policy_version=0)
    health = await client.health()
    assert (caught.value.kind, health.status, health.error.kind) == ("quota", "stopped", "quota")
    assert (await service.send("/health", "GET")).status == 503
    await client.submit(sums(1), key="k")
    with pytest.raises(StopRun, match="quota"):
        await anext(client.stream_result("k"))
    with pytest.raises(StopRun, match="quota"):
        await client.result("k")
    service.model.fault = None
    batch = await client.collect(2, policy_version=0)
    assert (batch.step, batch.stats.scored, (await client.health()).status) == ("0.0", 4, "ok")
    assert (await client.result("k")).stats.scored == 2


async def test_a_full_backlog_is_waited_out(service):
    client = await service.start(training={"max_backlog": 4})
    service.model.held = {0, 1}
    await client.submit(sums(2), key="a")
    refused = await service.send("/v1/submit", json={"key": "b", "tasks": sums(1)})
    assert (refused.status, refused.headers["Retry-After"]) == (429, "1")
    assert not await client.submit(sums(2), key="a")
    with pytest.raises(RetryLater, match="max_backlog") as caught:
        await (await service.client(patience_s=0)).submit(sums(1), key="b")
    assert (caught.value.kind, (await client.health()).backlog) == ("backlog", 4)
    waiting = asyncio.create_task(client.submit(sums(1), key="b"))
    await client.health()
    service.model.held = set()
    assert await waiting


async def test_a_wrong_address_says_so(service):
    async with Client(f"http://127.0.0.1:{unused_port()}", patience_s=0.01) as client:
        with pytest.raises(RetryLater, match="cannot connect"):
            await client.pause()
    async with Scripted(lambda _: completion()) as other, Client(other.url) as client:
        with pytest.raises(ConfigError, match="did not answer as `rollout serve` does"):
            await client.result("k")
    with pytest.raises(ConfigError, match="give the URL"):
        Client("localhost:8700")
    with pytest.raises(RuntimeError, match="open the Client first"):
        Client("http://127.0.0.1:1").pause_sync()


async def test_the_blocking_forms(service):
    await service.start()

    def trainer():
        with Client(service.url) as client:
            client.pause_sync()
            client.set_version_sync(1)
            assert client.submit_sync(sums(2), key="k", rollouts_per_task=1)
            assert msgspec.structs.astuple(client.health_sync()) == ("paused", 1, 2, None, [], {})
            client.resume_sync(2)
            assert sorted(index for index, _ in client.stream_result_sync("k")) == [0, 1]
            assert [rollout.policy_version for rollout in client.result_sync("k").rollouts] == [2, 2]
            assert (client.withdraw_sync("k"), client.cancel_sync("x")) == (0, False)
            assert client.collect_sync(1, policy_version=2, step=9).step == "9"
            assert client.evaluate_sync(policy_version=2, tasks=sums(1)).stats.scored == 2

    await asyncio.to_thread(trainer)


def test_the_client_takes_what_the_engine_takes():
    shared = {name for name in vars(Client).keys() & vars(Orchestrator).keys() if name[0] != "_"}
    assert shared >= {
        "collect",
        "evaluate",
        "submit",
        "result",
        "withdraw",
        "cancel",
        "pause",
        "collect_sync",
    }
    for name in shared:
        assert inspect.signature(getattr(Client, name)) == inspect.signature(getattr(Orchestrator, name))


async def test_what_is_no_list_of_rows_is_refused_as_the_engine_does(service):
    for source in (await service.start(), service.engine):
        with pytest.raises(ConfigError, match="give a list of rows"):
            await source.collect(tasks=5, policy_version=0)


async def test_metrics_name_the_run_when_it_is_the_working_folder(service, monkeypatch):
    service.out.mkdir(exist_ok=True)
    monkeypatch.chdir(service.out)
    name, service.out = service.out.name, "."
    await service.start()
    assert f'run="{name}"' in await (await service.send("/metrics", "GET")).text()
