"""Under `pause: drain`, a server that is killed and started again loses its version, with no call sent."""

import asyncio
import contextlib
import errno
import signal
import subprocess
import sys
import time
from pathlib import Path

import aiohttp
import pytest
from aiohttp import web

from orchestrator import ConfigError
from orchestrator.client import Client
from orchestrator.policies import liveness
from orchestrator.policies.config import OpenAIConfig
from orchestrator.policies.server_control import ServerAddress
from orchestrator.testing.server import LoopbackServer
from orchestrator.util.secrets import Secrets
from support import sums, until, unused_port
from support.updates import states, trainer, until_states, versions

STALE = [("stale", None)]


class ServerProcess:
    def __init__(self, *words):
        self.words, self.port, self.process = words, unused_port(), None
        self.url = f"http://127.0.0.1:{self.port}"
        self.base_url = f"{self.url}/v1"

    def start(self):
        command = [sys.executable, Path(__file__).with_name("server_process.py"), str(self.port), *self.words]
        self.process = subprocess.Popen(command, stdout=subprocess.PIPE)
        with self.process.stdout as output:
            assert output.readline() == b"ready\n"
        return self

    def kill(self):
        self.process.kill()
        self.process.wait()

    def restart(self):
        self.kill()
        self.start()


@pytest.fixture
def started(quick_retries):
    with contextlib.ExitStack() as stack:

        def start(*words):
            stack.callback((server := ServerProcess(*words).start()).kill)
            return server

        yield start


class Proxy(LoopbackServer):
    """Answers `away` while it cannot reach the server. Each status in `instead` replaces one answer."""

    def __init__(self, server, away=502):
        super().__init__()
        self.server, self.away, self.instead, self.checks = server, away, [], 0

    @property
    def base_url(self):
        return f"{self.url}/v1"

    def _routes(self):
        return [web.route("*", "/{path:.*}", self._forward)]

    async def _forward(self, request):
        self.checks += request.path == "/v1/models"
        if self.instead:
            return web.Response(status=self.instead.pop())
        url, body = self.server.url + request.path, await request.read()
        try:
            async with aiohttp.request(request.method, url, data=body) as answer:
                return web.Response(status=answer.status, body=await answer.read())
        except aiohttp.ClientError:
            return web.Response(status=self.away)

    async def checked(self, times):
        wanted = self.checks + times
        await until(lambda: self.checks >= wanted)


@pytest.mark.parametrize("executor", ["local", {"type": "process", "workers": 1}])
async def test_a_restart_while_the_trainer_blocks_the_event_loop(out, started, executor, caplog):
    server = started()
    async with trainer(out, [server], executor=executor) as engine:
        assert versions(await engine.collect(1, policy_version=3)) == {3}
        server.restart()
        await until_states(engine, STALE)
        assert versions(await engine.collect(1, policy_version=3)) == {None}
        assert "may have restarted" in caplog.text and "policy_version is None" in caplog.text
        with pytest.raises(ConfigError, match=r"may have restarted .* `add_replica`"):
            await engine.evaluate(tasks=sums(1), policy_version=3)
        await engine.add_replica(server.base_url, policy_version=3)
        evaluation = await engine.evaluate(tasks=sums(1), policy_version=3)
        assert versions(evaluation) == {3} and not evaluation.repeated


async def test_a_restart_between_two_checks(out, started, monkeypatch):
    monkeypatch.setattr(liveness, "CHECK_EVERY_S", 3600)
    server = started()
    async with trainer(out, [server]) as engine:
        await engine.collect(1, policy_version=3)
        server.restart()
        await until_states(engine, STALE)


async def test_one_of_several_gets_no_more_calls(out, started, pair):
    server = started()
    async with trainer(out, [server, pair[0]]) as engine:
        await engine.resume(3)
        server.restart()
        await until_states(engine, [*STALE, ("serving", 3)])
        assert versions(await engine.collect(4, policy_version=3)) == {3} and len(pair[0].tasks) == 8


@pytest.mark.parametrize("away", [502, 503])
async def test_the_only_server_behind_a_proxy(out, started, away, monkeypatch):
    monkeypatch.setattr(liveness, "UNAVAILABLE_S", 0.1)
    server = started()
    async with Proxy(server, away) as proxy, trainer(out, [proxy]) as engine:
        await engine.collect(1, policy_version=3)
        server.kill()
        await until_states(engine, STALE)
        server.start()
        assert versions(await engine.collect(1, policy_version=3)) == {None}


async def test_a_proxy_that_swaps_vllm_servers_with_no_failed_request(out, started):
    older, newer = started("vllm"), started("vllm")
    seconds = int(time.time())
    await until(lambda: time.time() >= seconds + 1)  # a server's clock is read in whole seconds
    async with Proxy(older) as proxy, trainer(out, [proxy]) as engine:
        await engine.resume(3)
        proxy.server = newer  # as a load balancer would: it was there at the update
        await proxy.checked(2 * liveness.START_TIME_EVERY)
        assert await states(engine) == [("serving", 3)]
        proxy.server = await asyncio.to_thread(started, "vllm")
        await until_states(engine, STALE)


async def test_a_server_that_is_slow_or_refuses_now_and_then_keeps_its_version(out, started, monkeypatch):
    monkeypatch.setattr(liveness, "UNAVAILABLE_S", 3600)
    monkeypatch.setattr(liveness, "_THROTTLED_S", 0.05)
    server = started()
    async with Proxy(server) as proxy, trainer(out, [proxy]) as engine:
        await engine.resume(3)
        proxy.instead = [502, 200, 503, 503, 503, 500, 504, 429, 401]
        await until(lambda: not proxy.instead)
        monkeypatch.setattr(liveness, "_ANSWER_S", 0.05)
        await proxy.checked(2)
        server.process.send_signal(signal.SIGSTOP)
        await proxy.checked(3)
        server.process.send_signal(signal.SIGCONT)
        assert versions(await engine.collect(1, policy_version=3)) == {3}


@pytest.mark.parametrize(
    ("number", "times", "gone"),
    [
        (errno.EMFILE, 99, False),
        (errno.EHOSTUNREACH, 3, False),
        (errno.ECONNREFUSED, 1, False),
        (errno.ECONNREFUSED, 2, True),
    ],
)
async def test_a_fault_of_ours_or_a_moment_without_network_is_no_restart(
    pair, monkeypatch, number, times, gone
):
    errors, get = [OSError(number, "no")] * times, aiohttp.ClientSession.get

    def failing(*args, **options):
        if errors:
            raise errors.pop()
        return get(*args, **options)

    monkeypatch.setattr(aiohttp.ClientSession, "get", failing)
    monkeypatch.setattr(liveness, "UNAVAILABLE_S", 3600)
    config = OpenAIConfig(type="openai", base_url=pair[0].base_url, model="m")
    server = liveness.Liveness(ServerAddress(pair[0].base_url, config, Secrets()))
    assert bool(await server.why_gone()) == gone


async def test_a_settled_doubt_does_not_refuse_an_evaluation_whose_turns_have_no_version(
    out, started, monkeypatch
):
    server = started()
    async with trainer(out, [server]) as engine:
        await engine.collect(1, policy_version=3)
        server.restart()
        await until_states(engine, STALE)
        await engine.add_replica(server.base_url, policy_version=3)
        monkeypatch.setattr("orchestrator.policies.replicas.version_of", lambda *_, **__: None)
        assert versions(await engine.evaluate(tasks=sums(1), policy_version=3)) == {None}


async def test_a_trainer_may_restart_the_server_to_update_it(out, started, caplog):
    server = started()
    async with trainer(out, [server]) as engine:
        await engine.collect(1, policy_version=1)
        server.restart()
        assert versions(await engine.collect(1, policy_version=2)) == {2}
        for version in (3, 3):
            await engine.pause()
            server.restart()
            await engine.resume(version)
            assert versions(await engine.collect(1, policy_version=version)) == {version}
        assert "stale" not in caplog.text
        await engine.pause()
        server.restart()
        await engine.resume()  # this does not say that any weights were loaded
        await until_states(engine, STALE)


async def test_replicas_that_are_away_at_an_update(out, pair):
    async with trainer(out, pair) as engine:
        for server in pair:
            await server.stop()
        await engine.resume(1)
        for server in pair:
            await server.start()
        assert versions(await engine.collect(4, policy_version=1)) == {1} and all(s.tasks for s in pair)
        await pair[1].stop()
        await engine.resume(2)
        await pair[1].start()
        await until_states(engine, [("serving", 2), *STALE])


async def test_through_rollout_serve_and_its_restarts(cli, started):
    server, port = started("vllm"), str(unused_port())
    cli.job(sums(8), policy={"base_url": server.base_url, "model": "m"})

    async def serve_again(service=None, meanwhile=lambda: None):
        if service:
            service.terminate()
            service.wait()
        meanwhile()
        return cli.start("serve", "job.yaml", "--out", "run", "--port", port)

    async with Client(f"http://127.0.0.1:{port}") as client:
        service = await serve_again()
        assert versions(await client.collect(1, policy_version=3)) == {3}
        service = await serve_again(service)
        assert versions(await client.collect(1, policy_version=3)) == {3}
        service = await serve_again(service, server.restart)
        assert versions(await client.collect(1, policy_version=3)) == {None}
        service = await serve_again(service)
        assert await states(client) == STALE
        assert versions(await client.collect(1, policy_version=4)) == {4}
        server.restart()
        await until_states(client, STALE)
        assert versions(await client.collect(1, policy_version=4)) == {None}
