"""Several servers of one model, as one policy."""

import asyncio
import copy
import time
from collections.abc import Awaitable, Sequence
from typing import TYPE_CHECKING, cast

from orchestrator.calls.deadlines import within
from orchestrator.calls.guard import PROBE_TIMEOUT_S
from orchestrator.calls.outage import Outage
from orchestrator.calls.replica_table import ReplicaState
from orchestrator.calls.resources import Resources
from orchestrator.calls.version_gate import PolicyVersionGate
from orchestrator.errors import Fault, Refused, RetryLater, StopRun, as_fault
from orchestrator.policies.base import Episode, PolicySection, RemotePolicy, Tools
from orchestrator.policies.replica import Replica, choose
from orchestrator.policies.reported_versions import WRONG_WEIGHTS, version_of
from orchestrator.telemetry import activity
from orchestrator.telemetry.stats import Stage
from orchestrator.types import Message, Reply
from orchestrator.util.concurrency import cancel_all

if TYPE_CHECKING:
    from orchestrator.policies.config import HttpPolicyConfig
    from orchestrator.policies.http import HttpPolicy

_SENT_BY_A_LIVE_SERVER = ("rate_limited", "aborted")


class Replicas:
    """Spreads calls over replicas. If a call fails and its replica fails a probe too, the call moves on to
    another within the same try. A fault comes out only if the call caused it or no replica is left.
    """

    def __init__(
        self, config: PolicySection, resources: Resources, stage: Stage, gate: PolicyVersionGate
    ) -> None:
        self._config, self._resources = config, resources
        self._replicas = [self._build(name, server) for name, server in config.replicas().items()]
        self._removed: list[Replica] = []
        self._timeout_s = config.timeout_s
        self._probe_timeout_s = min(config.timeout_s, PROBE_TIMEOUT_S)
        self._stage = stage
        self._version_gate = gate
        self._background = resources.background
        self._placed = 0

    @property
    def longest_try_s(self) -> float:
        """A try may wait for each replica in turn, and for its probe. The guard's deadline must allow it."""
        return len(self._replicas) * (self._timeout_s + self._probe_timeout_s) + 1

    def follow(self, states: Sequence[ReplicaState]) -> None:
        """From now on, these are the replicas."""
        table, before = self._version_gate.table, {replica.url: replica for replica in self._replicas}
        self._replicas = []
        for state in states:
            server = self._config.model_copy(update={"base_url": state.url})
            replica = before.pop(state.url, None) or self._build(state.name, server)
            self._replicas.append(replica)
            replica.state, replica.stage = state, self._resources.telemetry.stage("replica", state.name)
            policy = cast("HttpPolicy", replica.policy)
            if table.model_names:
                policy.use_model(table.model_at(self._config.model_name, state.version))
            if table.server and state.version is not None:
                policy.report_versions(table.server)
            if replica.dropped and state.status == "serving":
                self._start_check(replica)  # if it is still down, it has missed the update
        for replica in before.values():
            replica.mark(dropped=False)
            self._removed.append(replica)
            self._background.start(self._close(replica))

    async def generate(self, messages: list[Message], tools: Tools, episode: Episode) -> Reply:
        tried: list[Replica] = []
        candidates = self._candidates(tried)
        while candidates:
            home = episode.memory
            if home is None and episode.group is not None:
                # Groups are numbered in a row, so they take turns, and all workers agree without asking.
                home = candidates[episode.group % len(candidates)]
            replica = choose(candidates, home, self._placed)
            if replica is not episode.memory:
                episode.memory = replica
                self._placed += 1
            try:
                return await self._call(replica, messages, tools, episode)
            except (RetryLater, StopRun) as fault:
                tried.append(replica)
                dead = await self._is_to_blame(replica, fault)
                candidates = self._candidates(tried)
                if not dead or all(other.dropped for other in candidates):
                    episode.memory = None  # a replica that fails only real work must not get every retry
                    raise
                self._stage.error(fault)
                self._stage.retry(fault)
            except Refused as fault:
                # The guard's probe would be answered by another replica, and this one's fault go unseen.
                if fault.kind == "auth" and isinstance(answer := await self._probe(replica), StopRun):
                    raise answer from None
                raise
        raise self._none_left()

    async def probe(self, *, brief: bool = False) -> Reply:
        """The first answer from any replica."""
        statuses = ("serving",) if self._version_gate.table.server else ("serving", "stale")
        if not (usable := [r for r in self._replicas if r.state is None or r.state.status in statuses]):
            raise self._none_left()
        probes = [asyncio.create_task(self._probe(replica, brief=brief)) for replica in usable]
        faults = []
        try:
            for probe in asyncio.as_completed(probes):
                if isinstance(answer := await probe, Reply):
                    return answer
                faults.append(answer)
        finally:
            await cancel_all(*probes)
        # A refusal is an answer, and a replica that may come back is a reason not to stop yet.
        raise min(faults, key=lambda fault: (isinstance(fault, StopRun), isinstance(fault, RetryLater)))

    async def aclose(self) -> None:
        for replica in [*self._replicas, *self._removed]:
            await self._close(replica)

    def _build(self, name: str, server: PolicySection) -> Replica:
        url = cast("HttpPolicyConfig", server).urls[0].rstrip("/")
        return Replica(name, cast(RemotePolicy, server.build(self._resources)), url)

    async def _close(self, replica: Replica) -> None:
        await cancel_all(*filter(None, [replica.check]))  # first: one that ends starts a revival
        await cancel_all(*filter(None, [replica.revival]))
        await replica.policy.aclose()
        if replica in self._removed:
            self._removed.remove(replica)

    def _candidates(self, tried: Sequence[Replica]) -> list[Replica]:
        untried = [replica for replica in self._replicas if replica not in tried] if tried else self._replicas
        serving = [r for r in untried if r.state is None or r.state.status == "serving"]
        if answering := [replica for replica in serving if not replica.dropped]:
            return answering
        if not self._version_gate.table.server:  # nobody can tell its weights, so its turns get no version
            serving += [
                r for r in untried if r.state and (r.state.status, r.state.version) == ("stale", None)
            ]
        # With all of them dropped, calls still go out, so that the breaker sees the outage.
        return [replica for replica in serving if not replica.dropped] or serving

    def _none_left(self) -> RetryLater:
        stale = (f"{r.state.name}: {r.state.reason}" for r in self._replicas if r.state and r.state.reason)
        said = f"no replica is known to have the current weights ({next(stale, 'all are drained')})"
        return RetryLater(f"{said}. Load them, and call `add_replica`", kind="no_replica")

    async def _call(self, replica: Replica, messages: list[Message], tools: Tools, episode: Episode) -> Reply:
        gate, sent = self._version_gate, copy.copy(replica.state)
        call = self._within(self._timeout_s, replica, replica.policy.generate(messages, tools, episode))
        replica.load += 1
        activity.own().replica = replica.name
        gate.change_load(replica.url, 1)
        try:
            reply = await (replica.counted(call, gate.clock) if sent else call)
            if sent and replica.state:
                episode.policy_version = version_of(reply, sent, replica.state, gate.table.server is not None)
                replica.answered_at = sent.version
        except RetryLater as fault:
            if sent and fault.kind == WRONG_WEIGHTS:
                gate.doubt(sent.url, sent.doubts, self._resources.telemetry.message(fault))
            raise
        finally:
            replica.load -= 1
            gate.change_load(replica.url, -1)
        self._take_back(replica)
        return reply

    async def _is_to_blame(self, replica: Replica, fault: Fault) -> bool:
        """Calls that fail together share one probe."""
        if fault.kind == WRONG_WEIGHTS:
            return True
        if isinstance(fault, StopRun):  # with a name for each version, this is how a restart shows
            if not (fault.kind == "not_found" and self._version_gate.table.model_names):
                return False
        elif fault.kind in _SENT_BY_A_LIVE_SERVER:
            return False
        if not replica.dropped and replica in self._replicas:
            await asyncio.wait([self._start_check(replica)])
        return replica.dropped or replica not in self._replicas

    def _start_check(self, replica: Replica) -> asyncio.Task[None]:
        if replica.check is None or replica.check.done():
            replica.check = self._background.start(self._check(replica))
        return replica.check

    async def _check(self, replica: Replica) -> None:
        if isinstance(fault := await self._probe(replica), Fault) and _shows_it_down(fault):
            replica.mark(dropped=True)
            self._stage.note(f"dropped replica {replica.name}", fault)
            if replica.revival is None or replica.revival.done():
                replica.revival = self._background.start(self._revive(replica, fault))

    async def _revive(self, replica: Replica, fault: Fault) -> None:
        outage = Outage(PROBE_TIMEOUT_S)
        while replica.dropped:
            outage.failed(fault, now := time.monotonic())
            await asyncio.sleep(outage.probe_in(now))
            if self._version_gate.paused:
                await self._version_gate.passable(self._stage)
            if replica.dropped and isinstance(answer := await self._probe(replica), Fault):
                fault = answer

    async def _probe(self, replica: Replica, *, brief: bool = True) -> Reply | Fault:
        answer: Reply | Fault
        seconds = self._probe_timeout_s if brief else self._timeout_s
        gate, sent = self._version_gate, copy.copy(replica.state)
        try:
            answer = await self._within(seconds, replica, replica.policy.probe(brief=brief))
        except Exception as error:
            answer = as_fault(error)
        if not _shows_it_down(answer):
            self._take_back(replica)
        elif sent and gate.table.would_hide_a_restart(sent.version) and self._may_restart(replica, answer):
            said = self._resources.telemetry.message(cast(Fault, answer))
            gate.doubt(sent.url, sent.doubts, f"it failed a probe, and may have restarted: {said}")
        return answer

    def _may_restart(self, replica: Replica, answer: Reply | Fault) -> bool:
        """Without labels a doubt lasts until the next update, so a server that is only busy earns none.

        One that has not answered at this version yet may be starting with its weights. The coordinator's
        own checks decide that.
        """
        if self._version_gate.table.server or replica.state is None:
            return True
        kinds = ("connection", "server_error") if len(self._replicas) > 1 else ("connection",)
        gone = isinstance(answer, Fault) and answer.kind in kinds
        return gone and replica.answered_at == replica.state.version

    def _within(self, seconds: float, replica: Replica, call: Awaitable[Reply]) -> Awaitable[Reply]:
        problem = f"no answer from {replica.name} within {seconds:g} s"
        return within(seconds, call, problem, clock=self._resources.clock)

    def _take_back(self, replica: Replica) -> None:
        if replica.dropped:
            replica.mark(dropped=False)
            self._stage.log.info(f"took back replica {replica.name}")


def _shows_it_down(answer: Reply | Fault) -> bool:
    return isinstance(answer, RetryLater | StopRun) and answer.kind not in _SENT_BY_A_LIVE_SERVER
