import asyncio
from collections import Counter

import pytest

from orchestrator import ConfigError
from support import sums, until
from support.updates import states, trainer, until_states, versions


async def test_replicas_come_and_go_during_a_planned_run(out, pair):
    first, second = pair
    first.held = True
    async with trainer(out, [first], concurrency=4) as engine:
        running = asyncio.create_task(engine.run())
        await until(lambda: first.waiting == 4)
        with pytest.raises(ConfigError, match="last replica"):
            await engine.drain_replica(first.base_url)
        await engine.add_replica(second.base_url)
        removing = asyncio.create_task(engine.remove_replica(first.base_url))
        await until(lambda: engine._engine.updates.replicas.listed()[0].status == "drained")
        assert not removing.done()
        first.held = False
        await removing
        assert len(first.tasks) == 4 and (await running).ok
        await engine.remove_replica(first.base_url)
        assert [replica.url for replica in await engine.replicas()] == [second.base_url]
    assert (first.calls, second.calls) == (4, 124)


async def test_a_rolling_update_that_broke_off_labels_nothing_wrongly_and_can_be_finished(out, pair):
    first, second = pair
    async with trainer(out, pair) as engine:
        await engine.collect(2, policy_version=1)
        await engine.drain_replica(first.base_url)
        await engine.add_replica(first.base_url, policy_version=2)
        assert versions(await engine.collect(4, policy_version=2)) == {2} and second.calls == 2
        assert await states(engine) == [("serving", 2), ("stale", 1)]
        assert [urls async for urls in engine.rolling_update(2)] == [[second.base_url]]
        assert await states(engine) == [("serving", 2)] * 2


async def test_without_labels_a_replica_that_was_down_waits_for_the_next_update(out, pair):
    first, second = pair
    async with trainer(out, pair) as engine:
        await engine.resume(3)
        await second.stop()
        await until_states(engine, [("serving", 3), ("stale", None)])
        await second.start()
        assert versions(await engine.collect(4, policy_version=3)) == {3} and not second.tasks

        await first.stop()
        batch = await engine.collect(2, policy_version=3)
        assert versions(batch) == {None}
        assert (batch.stats.max_staleness, batch.stats.mean_staleness) == (None, None)

        await engine.pause()
        await engine.resume(4)
        assert versions(await engine.collect(2, policy_version=4)) == {4}


async def test_each_version_has_its_own_name_and_a_replica_without_it_is_passed_over(out, pair):
    first, second = pair
    async with trainer(out, pair, training={"versioned_model": "lora-{version}"}) as engine:
        second.missing = {"lora-2"}
        for step in range(3):
            assert versions(await engine.collect(2, policy_version=step)) == {step}
            await engine.resume(step + 1)
    assert first.models == ["m"] * 2 + ["lora-1"] * 2 + ["lora-2"] * 4 and len(second.tasks) == 4


async def test_a_group_shares_a_replica_until_the_load_is_uneven(out, pair):
    async with trainer(out, pair, rollouts_per_task=4, concurrency=64) as engine:
        await engine.collect(8, policy_version=0)
        assert [sorted(Counter(server.tasks).values()) for server in pair] == [[4] * 4] * 2
        pair[0].held = pair[1].held = True
        await engine.submit(sums(1), key="k", rollouts_per_task=40)
        await until(lambda: pair[0].waiting + pair[1].waiting == 40)
        assert min(server.waiting for server in pair) >= 15


async def test_bad_calls_change_nothing(out, pair):
    async with trainer(out, pair[:1]) as engine:
        await engine.resume(3)
        url = pair[1].base_url
        for call, complaint in [
            (engine.add_replica(url), "give the `policy_version`"),
            (engine.add_replica(url, policy_version=2), "is at version 3"),
            (engine.add_replica(url, policy_version=-1), "whole number"),
            (engine.add_replica(url, policy_version=3, variant="other"), "which `variant`"),
            (engine.add_replica("nowhere", policy_version=3), "full URL"),
            (engine.add_replica(f"{url}?key=aB3dE6gH9jK2mN5pQ8sT1vW4", policy_version=3), "no secret"),
            (engine.drain_replica(url), "there is no replica"),
            (anext(engine.rolling_update(4)), "none would be left"),
        ]:
            with pytest.raises(ConfigError, match=complaint):
                await call
        assert await states(engine) == [("serving", 3)]


@pytest.mark.parametrize("executor", ["local", {"type": "process", "workers": 1}])
async def test_the_only_server_has_no_version_after_a_restart(out, pair, executor):
    server = pair[0]
    async with trainer(out, [server], executor=executor) as engine:
        assert versions(await engine.collect(2, policy_version=3)) == {3}
        await server.stop()
        collecting = asyncio.create_task(engine.collect(2, policy_version=3))
        await until_states(engine, [("stale", None)])
        await server.start()
        assert versions(await collecting) == {None}
        await engine.add_replica(server.base_url, policy_version=3)
        assert versions(await engine.collect(2, policy_version=3)) == {3}


async def test_the_only_server_may_still_be_starting_with_the_new_weights(out, pair):
    server = pair[0]
    async with trainer(out, [server]) as engine:
        await engine.collect(2, policy_version=3)
        await server.stop()
        collecting = asyncio.create_task(engine.collect(2, policy_version=4))
        await until(lambda: engine._engine.telemetry.stage("replica", server.base_url).down)
        await server.start()
        assert versions(await collecting) == {4}
