"""A restarted trainer gets its batches again. A new training, or a second client, does not."""

import asyncio
import contextlib
import os
import signal
import subprocess
import sys

import pytest

from orchestrator import ConfigError, StopRun
from orchestrator.client import Client
from orchestrator.service import heartbeat, step_owners
from support import sums, until


async def train(service, versions, ending=None):
    with contextlib.suppress(ZeroDivisionError, SystemExit):
        async with Client(service.url) as client:
            batches = [await client.collect(1, policy_version=version) for version in versions]
            if ending:
                raise ending
    return [batch.repeated for batch in batches]


@pytest.mark.parametrize("ending", [None, SystemExit(0)])
@pytest.mark.parametrize("keep", [None, 2])
async def test_a_training_that_ended_is_not_begun_again_even_on_a_new_server(service, ending, keep):
    await service.start(training={"keep_batches": keep})
    await train(service, range(3), ending)
    await service.stop()
    await service.start(training={"keep_batches": keep})
    with pytest.raises(ConfigError, match=r"ran to its end.* another `out`"):
        await train(service, range(3))
    assert await train(service, range(2, 4)) == [True, False]


@pytest.mark.parametrize("ending", [ZeroDivisionError(), SystemExit(1)])
async def test_a_training_that_broke_off_gets_its_batches_again(service, ending):
    await service.start()
    await train(service, [0])
    await train(service, [1], ending)
    assert await train(service, range(3)) == [True, True, False]


async def test_stopping_the_server_ends_no_training_and_fails_no_client(service, caplog):
    await service.start()
    async with Client(service.url) as client:
        await client.collect(1, policy_version=0)
        await service.stop()
    assert "was not told that this training has ended" in caplog.text
    await service.start()
    assert await train(service, [0]) == [True]


@pytest.fixture
def quick_heartbeats(monkeypatch):
    monkeypatch.setattr(heartbeat, "EVERY_S", 0.02)
    monkeypatch.setattr(step_owners, "SILENCE_S", 3600)


async def test_of_two_clients_that_start_at_once_only_one_gets_a_batch(service, quick_heartbeats):
    clients = [await service.start(), await service.client()]
    results = await asyncio.gather(*(c.collect(1, policy_version=0) for c in clients), return_exceptions=True)
    (refusal,) = [result for result in results if isinstance(result, ConfigError)]
    assert "two clients" in str(refusal) and "its own `step`" in str(refusal)
    assert not (await clients[1 - results.index(refusal)].collect(1, policy_version=1)).repeated
    shared = [await client.collect(1, policy_version=2, step=2) for client in clients]
    assert shared[0].groups == shared[1].groups


async def test_a_restarted_server_learns_again_whose_steps_they_are(service, quick_heartbeats, monkeypatch):
    await (await service.start()).collect(1, policy_version=0)
    await service.stop()
    heard, hear = [], step_owners.StepOwners.hear
    monkeypatch.setattr(step_owners.StepOwners, "hear", lambda *args, **kw: heard.append(hear(*args, **kw)))
    second = await service.start()
    await until(lambda: len(heard) > 1)
    with pytest.raises(ConfigError, match="two clients"):
        await second.collect(1, policy_version=0)


BUSY_TRAINER = """
import asyncio, sys
from orchestrator.client import Client

async def main():
    async with Client(sys.argv[1]) as client:
        await client.collect(1, policy_version=0)
        print("training", flush=True)
        input()  # blocks the event loop, as a gradient step would
        await client.collect(1, policy_version=1)

asyncio.run(main())
"""


@pytest.mark.parametrize("fate", [signal.SIGKILL, signal.SIGSTOP])
async def test_a_client_is_replaced_only_once_it_is_silent(service, quick_heartbeats, monkeypatch, fate):
    second, pipes = await service.start(), dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen([sys.executable, "-c", BUSY_TRAINER, service.url], **pipes) as first:
        try:
            assert await asyncio.to_thread(first.stdout.readline) == b"training\n"
            with pytest.raises(ConfigError, match="two clients"):
                await second.collect(1, policy_version=0)
            first.send_signal(fate)
            os.waitid(os.P_PID, first.pid, os.WEXITED | os.WSTOPPED | os.WNOWAIT)
            await second.health()  # by now, the last heartbeat has been read
            monkeypatch.setattr(step_owners, "SILENCE_S", 0.2)
            assert (await second.collect(1, policy_version=0)).repeated
            if fate == signal.SIGSTOP:
                first.send_signal(signal.SIGCONT)
                assert b"two clients" in (await asyncio.to_thread(first.communicate, b"\n"))[1]
        finally:
            first.kill()


@pytest.mark.parametrize("method", ["collect", "evaluate"])
async def test_a_call_from_before_an_update_does_not_state_its_version_to_a_new_server(service, method):
    client = await service.start()
    service.model.held = {0}
    waiting = asyncio.create_task(getattr(client, method)(tasks=sums(1), policy_version=1))
    await until(lambda: service.model.asked)
    await client.resume(2)
    await service.stop()
    service.model.held = set()
    await service.start()
    with pytest.raises(StopRun, match="changed to version 2"):
        await waiting
    assert (await client.health()).policy_version == 2


async def test_a_client_that_closes_while_another_waits_for_its_step_is_gone():
    owners = step_owners.StepOwners()
    assert await owners.take("0.0", "first", None, 60)
    second = asyncio.create_task(owners.take("0.0", "second", None, 60))
    await asyncio.sleep(0)
    owners.hear("first", closing=True)
    assert await second
