import asyncio
import contextlib
import time

import aiohttp
import pytest

from orchestrator import ConfigError, Orchestrator, StopRun
from orchestrator.calls.replica_table import ReplicaState
from orchestrator.client import Client
from orchestrator.policies.reported_versions import version_of, version_spans
from orchestrator.service.server import serving
from orchestrator.training.updates import weight_updates
from orchestrator.types import Reply
from support import Scripted, refusal, sums, until
from support.updates import states, trainer, until_states, versions

VLLM = {"pause": "vllm"}


async def begin(engine, servers, tasks=2, calls=4):
    """Leaves calls of version 0 in flight."""
    await engine.resume(0)
    for server in servers:
        server.held = True
    await engine.submit(sums(tasks), key="k")
    await until(lambda: sum(server.waiting for server in servers) == calls)


async def finish(engine, servers):
    for server in servers:
        server.held = False
    return await engine.result("k")


@pytest.mark.parametrize(("pause", "stream"), [("vllm", False), ("vllm", True), ("sglang", False)])
async def test_calls_live_through_an_update_and_say_which_weights_wrote_what(out, pair, pause, stream):
    async with trainer(out, pair, {"stream": stream}, {"pause": pause}) as engine:
        await begin(engine, pair)
        await engine.pause()
        assert [server.weights.paused for server in pair] == [True, True]
        await engine.resume(1)
        batch = await finish(engine, pair)
    assert versions(batch) == {0} and batch.stats.max_staleness is None
    assert [r.trajectory.turns[0].version_spans for r in batch.rollouts] == [[(0, 0, 5), (1, 5, 10)]] * 4
    assert [(server.calls, server.weights.label) for server in pair] == [(2, "1")] * 2


async def agent(task, model):
    headers, body = {"Authorization": f"Bearer {model.api_key}"}, {"model": "m", "messages": task.messages}
    async with aiohttp.request("POST", f"{model.base_url}/chat/completions", json=body, headers=headers) as r:
        await r.read()


@pytest.mark.parametrize("environment", ["chat", {"type": "agent", "target": agent, "timeout_s": 30}])
async def test_a_pause_counts_against_no_timeout(out, pair, environment, monkeypatch):
    job = {"environment": environment, "rollout_timeout_s": 30}
    async with trainer(out, pair[:1], {"timeout_s": 30}, VLLM, **job) as engine:
        await begin(engine, pair[:1])
        await engine.pause()
        with an_hour_later(monkeypatch):
            await asyncio.sleep(0.02)
            await engine.resume(1)
            assert versions(await finish(engine, pair)) == {0}
    assert pair[0].calls == 4


@contextlib.contextmanager
def an_hour_later(monkeypatch):
    real = time.monotonic
    with monkeypatch.context() as patch:
        patch.setattr(time, "monotonic", lambda: real() + 3600)  # asyncio's own clock too
        yield


async def test_a_timeout_still_ends_a_call_after_a_pause(out, pair):
    async with trainer(out, pair[:1], {"timeout_s": 0.3, "max_attempts": 1}, VLLM) as engine:
        await begin(engine, pair[:1], tasks=1, calls=2)
        await engine.pause()
        await engine.resume(1)
        await until(lambda: pair[0].calls > 2)


async def test_a_replica_that_refuses_is_out_until_it_has_the_weights(out, pair):
    good, bad = pair
    async with trainer(out, pair, training=VLLM) as engine:
        await begin(engine, pair)
        bad.weights.refuses_pause = True
        await engine.pause()
        await engine.resume(1)
        assert await states(engine) == [("serving", 1), ("stale", None)] and bad.weights.label == "0"
        assert versions(await finish(engine, pair)) == {0, 1}
        assert sorted(good.tasks) == [0, 0, 1, 1], "what it wrote during the update is not kept"
        assert versions(await engine.collect(4, policy_version=1)) == {1} and bad.calls == 2

        bad.weights.label = "1"
        await until_states(engine, [("serving", 1)] * 2)
        await engine.pause()
        await engine.resume(2)
        bad.weights.refuses_pause = False
        await engine.pause()
        await engine.resume(3)
        assert await states(engine) == [("serving", 3)] * 2


async def test_a_pause_that_all_refuse_raises_and_generation_goes_on(out, pair):
    async with trainer(out, pair[:1], training=VLLM) as engine:
        await engine.resume(0)
        pair[0].weights.refuses_pause = True
        with pytest.raises(StopRun, match=r"no replica could be paused.*HTTP 500"):
            await engine.pause()
        assert versions(await engine.collect(1, policy_version=0)) == {0}


@pytest.mark.parametrize("label", ["default", "2"])
async def test_a_replica_that_restarts_with_old_weights_writes_nothing(out, pair, label):
    async with trainer(out, pair, training=VLLM) as engine:
        await engine.resume(5)
        pair[1].weights.label = label
        assert versions(await engine.collect(4, policy_version=5)) == {5} and len(pair[0].tasks) == 8
        assert versions(await engine.collect(4, policy_version=6)) == {6}
        assert await states(engine) == [("serving", 6), ("stale", None)]


async def test_the_only_server_restarts(out, pair):
    async with trainer(out, pair[:1], {"outage_s": 0.2}, VLLM) as engine:
        await engine.resume(5)
        await engine.pause()
        pair[0].weights.restart()
        with pytest.raises(StopRun, match="may have restarted"):
            await engine.resume(6)
        await engine.pause()
        await engine.resume(6)
        pair[0].weights.restart()
        with pytest.raises(StopRun, match="no replica is known to have the current weights"):
            await engine.collect(1, policy_version=6)
        await engine.add_replica(pair[0].base_url, policy_version=6)
        assert versions(await engine.collect(1, policy_version=6)) == {6}


async def test_going_back_during_a_pause_doubts_no_replica(out, pair):
    async with trainer(out, pair, training=VLLM) as engine:
        await engine.resume(7)
        pair[0].held = pair[1].held = True
        await engine.submit(sums(2), key="k")
        await until(lambda: pair[0].waiting + pair[1].waiting == 4)
        await engine.pause()
        await engine.resume(3)
        assert versions(await finish(engine, pair)) == {3}
        assert await states(engine) == [("serving", 3)] * 2


async def test_no_server_stays_paused_after_an_error_or_a_crash(out, pair):
    async with trainer(out, pair[:1], training=VLLM) as engine:
        await engine.add_replica(pair[1].base_url)
        await engine.pause()
    assert not any(server.weights.paused for server in pair)
    for server in pair:  # as kill -9 would have left them
        async with aiohttp.request("POST", f"{server.url}/pause?mode=keep"):
            assert server.weights.paused
    async with trainer(out, pair[:1], training=VLLM) as engine:
        assert versions(await engine.collect(1, policy_version=0)) == {0}
        assert not any(server.weights.paused for server in pair)


async def test_a_second_client_does_not_end_the_pause_of_one_that_is_running(out, pair, monkeypatch):
    monkeypatch.setattr("orchestrator.service.step_owners.SILENCE_S", 3600)
    async with (
        trainer(out, pair[:1], training=VLLM) as engine,
        serving(engine._engine, "127.0.0.1", 0, None) as url,
        Client(url) as first,
        Client(url) as second,
    ):
        await first.collect(1, policy_version=0)
        await first.pause()
        with pytest.raises(ConfigError, match="two clients"):
            await second.collect(1, policy_version=1)
        assert pair[0].weights.paused


async def test_through_the_service_and_its_restart(out, pair, monkeypatch):
    monkeypatch.setattr("orchestrator.service.step_owners.SILENCE_S", 0.05)

    @contextlib.asynccontextmanager
    async def served():
        async with (
            trainer(out, pair[:1], training=VLLM) as engine,
            serving(engine._engine, "127.0.0.1", 0, None) as url,
            Client(url, wait_s=0.01) as client,
        ):
            yield client

    async with served() as client:
        await client.collect(1, policy_version=0)
        await client.add_replica(pair[1].base_url, policy_version=0)
        await client.pause()
        assert pair[1].weights.paused
    async with served() as client:
        assert (await client.health()).status == "paused"
        await client.resume(1)
        assert await states(client) == [("serving", 1)] * 2
        assert versions(await client.collect(2, policy_version=1)) == {1}
        async for (url,) in client.rolling_update(2):
            assert [r.url for r in await client.replicas() if r.status == "drained"] == [url]
        await client.remove_replica(pair[0].base_url)
        await client.pause()
        with pytest.raises(ConfigError, match="paused"):
            await client.collect(1, policy_version=2)
    async with served() as restarted_trainer:
        assert versions(await restarted_trainer.collect(1, policy_version=2)) == {2}
        assert await states(restarted_trainer) == [("serving", 2)] and not pair[1].weights.paused


async def test_a_server_without_the_routes_is_found_at_the_first_batch(out):
    async with Scripted(lambda _: refusal(404, "Not Found")) as server:
        server.base_url = f"{server.url}/v1"
        async with trainer(out, [server], training=VLLM) as engine:
            with pytest.raises(StopRun, match="VLLM_SERVER_DEV_MODE=1"):
                await engine.collect(1, policy_version=0)


async def test_a_costly_drain_names_the_setting_once(out, pair, caplog, monkeypatch):
    monkeypatch.setattr(weight_updates, "COSTLY_S", 0)
    monkeypatch.setattr(weight_updates, "COSTLY_SHARE", 0)
    async with trainer(out, pair[:1]) as engine:
        for step in range(4):
            await engine.collect(1, policy_version=step)
            await engine.pause()
            await engine.resume(step + 1)
    assert caplog.text.count("set training.pause") == 1


@pytest.mark.parametrize(
    ("training", "complaint"),
    [
        (VLLM, "needs a policy with a `base_url`"),
        ({"versioned_model": "lora"}, "put {version} in"),
        ({"versioned_model": "v{version}", **VLLM}, "needs no pause"),
    ],
)
async def test_bad_settings(out, training, complaint):
    with pytest.raises(ConfigError, match=complaint):
        async with Orchestrator(out=out, policy="simulated", graders="numeric", training=training):
            pass


@pytest.mark.parametrize(("label", "spans"), [("4", [(4, 0, 9)]), ("5", None)])
def test_a_server_that_names_only_its_latest_version_cannot_make_a_reply_newer(label, spans):
    reply = Reply(version_spans=version_spans({"choices": [{}], "metadata": {"weight_version": label}}, 9))
    sent, now = ReplicaState("u", "u", version=4), ReplicaState("u", "u", version=5)
    assert (version_of(reply, sent, now, True), reply.version_spans) == (4, spans)


async def test_an_evaluation_whose_calls_lived_through_an_update_is_refused(out, pair):
    server = pair[0]
    server.held = True
    async with trainer(out, [server], training={"pause": "vllm"}, tasks=sums(1)) as engine:
        evaluating = asyncio.create_task(engine.evaluate(policy_version=1))
        await until(lambda: server.waiting == 2)
        await engine.pause()
        await engine.resume(2)
        server.held = False
        with pytest.raises(ConfigError, match="would mix the two"):
            await evaluating
