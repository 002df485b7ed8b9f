"""What the routes do, apart from HTTP."""

import asyncio
import time
from collections.abc import AsyncGenerator, Awaitable, Callable
from typing import Any

import msgspec

from orchestrator.engine.core import Engine
from orchestrator.errors import ConfigError, Fault, StopRun
from orchestrator.ledger import files
from orchestrator.ledger.writer import Ledger
from orchestrator.service import wire
from orchestrator.service.policy_servers import policy_servers
from orchestrator.service.shared_calls import Draining, SharedCalls
from orchestrator.service.step_owners import StepOwners
from orchestrator.telemetry.in_flight import WorkInFlight
from orchestrator.training.requests.keys import key_for
from orchestrator.training.requests.runner import RequestRunner
from orchestrator.training_types import Batch
from orchestrator.types import Task
from orchestrator.util import codec
from orchestrator.util.background import Background
from orchestrator.util.concurrency import uninterrupted


class Operations:
    """One method for each of `wire.ROUTES`. Those that wait return None when their time is up."""

    def __init__(self, engine: Engine, background: Background) -> None:
        self._engine = engine
        self._phases = engine.phases
        self._updates = engine.phases.updates
        self._paused_by: str | None = None
        self._ledger = engine.ledger
        self._version_gate = engine.components.version_gate
        self._telemetry = engine.telemetry
        self._calls = SharedCalls(background)
        self._saved: list[Any] = [None, False]
        self._watched: RequestRunner | None = None
        self._step_owners = StepOwners()
        self.draining = False

    async def start(self) -> None:
        """Go on with what an earlier server accepted, at the version and in the pause that it was left in."""
        if stored := await self._ledger.call(files.get_meta, self._ledger.db, "served"):
            self._saved = codec.loads(stored)
        version, paused = self._saved
        if version is not None:
            self._phases.set_version(version)
        if paused:
            self._telemetry.log.warning("the policy is still paused, until a caller resumes it")
            self._paused_by = await self._ledger.call(files.get_meta, self._ledger.db, "paused_by")
        await self._updates.restore(paused=paused)
        try:
            await self._updates.follow()
        except StopRun as reason:  # the model's servers may come up later than we do
            self._log_fault(reason)
        else:
            await self._ensure_running()

    async def _ensure_running(self) -> RequestRunner:
        """Start the run, or start it again after a fault."""
        if self.draining:
            raise Draining
        runner = await uninterrupted(self._phases.runner())
        if runner is not self._watched:
            self._watched = runner
            runner.running.add_done_callback(lambda _: self._log_fault(runner.run.error))
        return runner

    async def drain(self) -> None:
        self.draining = True
        self._engine.stop()
        if (runner := self._phases.current) is not None:
            await asyncio.wait([runner.running])
        await self._calls.drain()

    def health(self) -> wire.Health:
        runner = self._phases.current
        health = wire.Health("ok", self._version_gate.version, runner.queue.backlog if runner else 0)
        runtimes = self._engine.components.runtimes
        health.group_graded = [r.variant.name for r in runtimes if r.grading.has_group_graders]
        health.servers = policy_servers(self._engine.variants)
        if self.draining:
            health.status = "draining"
        elif runner is not None and runner.running.done():
            health.status = "stopped"
            try:
                runner.check()
            except Exception as error:
                health.error = self.problem(error)
        elif self._version_gate.paused:
            health.status = "paused"
        return health

    def problem(self, error: BaseException) -> wire.Problem:
        return wire.Problem(self._telemetry.message(error), error.kind if isinstance(error, Fault) else None)

    async def collect(self, asked: wire.Collect, wait_s: float) -> Batch | None:
        async def phase() -> Batch:
            await self._prepare(asked, asked.groups or len(asked.tasks or ()), asked.rollouts_per_task)
            tasks, size = None if asked.tasks is None else _tasks(asked.tasks), asked.rollouts_per_task
            return await self._phases.collect(
                asked.groups,
                tasks,
                asked.policy_version,
                asked.step,
                asked.variant,
                size,
                asked.sampling,
                served=True,
            )

        if asked.counted_by is not None:
            step, pausing = (
                key_for("step", asked.step),
                self._paused_by if self._version_gate.paused else None,
            )
            if not await self._step_owners.take(step, asked.counted_by, pausing, wait_s):
                return None
            if self._version_gate.paused and pausing == self._paused_by not in (None, "", asked.counted_by):
                await self.resume(wire.Resume(asked.policy_version))  # it crashed during its update
        # So that a restarted trainer joins the phase that it had asked for.
        return await self._join(msgspec.structs.replace(asked, counted_by=None), phase, wait_s)

    async def evaluate(self, asked: wire.Evaluate, wait_s: float) -> Batch | None:
        async def phase() -> Batch:
            await self._prepare(asked, len(asked.tasks or ()), None)
            tasks = None if asked.tasks is None else _tasks(asked.tasks)
            return await self._phases.evaluate(asked.variant, tasks, asked.policy_version, asked.sampling)

        return await self._join(asked, phase, wait_s)

    async def rewind(self, asked: wire.Rewind) -> wire.Health:
        async def go_back() -> None:
            await self._ensure_running()
            # Whoever sends one of these requests again means the weights as they are now.
            await self._calls.abandon()
            await self._phases.rewind(asked.policy_version, asked.step)
            await self._save(self._version_gate.version, self._version_gate.paused)
            await self._ensure_running()

        await uninterrupted(go_back())
        return self.health()

    async def submit(self, asked: wire.Submit) -> wire.Submitted:
        await self._ensure_running()
        tasks, size = _tasks(asked.tasks), asked.rollouts_per_task
        return wire.Submitted(await self._phases.submit(tasks, asked.key, asked.variant, size))

    async def result(self, asked: wire.Key, wait_s: float) -> Batch | None:
        runner, began, key = await self._ensure_running(), time.monotonic(), key_for("key", asked.key)
        request = await runner.find(key)
        # Waiting and reading are apart, so that a result counts as handed out only while its caller is there,
        # and so that reading may take longer than `wait_s`.
        try:
            async with asyncio.timeout(wait_s):
                await runner.wait(key, request)
        except TimeoutError:
            return None
        return await runner.result(key, began)

    async def stream(self, asked: wire.Stream) -> AsyncGenerator[wire.Finished, None]:
        """An unknown key is refused here, before the first line."""
        runner, key, skip = await self._ensure_running(), key_for("key", asked.key), set(asked.skip)
        await runner.find(key)
        return (wire.Finished(index, group) async for index, group in runner.stream(key) if index not in skip)

    async def withdraw(self, asked: wire.Key) -> wire.Withdrawn:
        # In this order, so that a run that starts again does not first replay what is withdrawn.
        groups = await uninterrupted(self._phases.withdraw(asked.key))
        await self._ensure_running()
        return wire.Withdrawn(groups)

    async def in_flight(self, _: wire.Look) -> WorkInFlight:
        return self._engine.in_flight()

    async def cancel(self, asked: wire.Cancel) -> wire.Cancelled:
        return wire.Cancelled(self._engine.cancel(asked.rollout_id))

    async def set_version(self, asked: wire.SetVersion) -> wire.Health:
        await self._save(self._phases.set_version(asked.policy_version), self._version_gate.paused)
        await self._updates.follow()
        return self.health()

    async def pause(self, asked: wire.Pause, wait_s: float) -> wire.Health | None:
        if self._updates.at_server and (name := asked.counted_by or "") != self._paused_by:
            await uninterrupted(self._ledger.call(_write_paused_by, self._ledger, name))
            self._paused_by = name
        try:
            async with asyncio.timeout(wait_s):
                await self._phases.pause()
        except TimeoutError:
            return None
        finally:
            await self._save(self._version_gate.version, self._version_gate.paused)
        return self.health()

    async def resume(self, asked: wire.Resume) -> wire.Health:
        try:
            await self._phases.resume(asked.policy_version)
        finally:
            await self._save(self._version_gate.version, self._version_gate.paused)
        await self._ensure_running()
        return self.health()

    async def replicas(self, _: wire.Request) -> wire.Replicas:
        return wire.Replicas(self._updates.replicas.listed())

    async def add_replica(self, asked: wire.AddReplica) -> wire.Replicas:
        await self._updates.add(asked.url, asked.policy_version, asked.variant)
        return await self.replicas(asked)

    async def drain_replica(self, asked: wire.ReplicaUrl, wait_s: float) -> wire.Replicas | None:
        return await self.replicas(asked) if await self._updates.drain(asked.url, wait_s) else None

    async def remove_replica(self, asked: wire.ReplicaUrl, wait_s: float) -> wire.Replicas | None:
        return await self.replicas(asked) if await self._updates.remove(asked.url, wait_s) else None

    async def finish(self, _: wire.Finish) -> wire.Health:
        await uninterrupted(self._phases.end.reached())
        return self.health()

    async def heartbeat(self, asked: wire.Heartbeat) -> wire.Health:
        first_step = None if asked.first_step is None else key_for("step", asked.first_step)
        self._step_owners.hear(asked.counted_by, first_step, closing=asked.closing)
        return self.health()

    async def _prepare(self, asked: wire.Collect | wire.Evaluate, groups: int, size: int | None) -> None:
        jobs = [v.job for v in self._engine.variants if asked.variant in (None, v.name)]
        rollouts = groups * (size or max((job.rollouts_per_task for job in jobs), default=1))
        if rollouts > (most := self._engine.job.training.max_backlog):
            raise ConfigError(f"{rollouts:,} rollouts are more than training.max_backlog ({most:,}) allows")
        beside = isinstance(asked, wire.Evaluate) and self._phases.under_way
        if not (self._version_gate.paused or beside):  # otherwise the engine does not take its version
            await self._save(asked.policy_version, False)
        await self._ensure_running()

    async def _save(self, version: int | None, paused: bool) -> None:
        if (state := [version, paused]) != self._saved:
            self._saved = state
            try:
                await uninterrupted(self._ledger.call(_write, self._ledger, state))
            except Fault:
                self._saved = []
                raise

    async def _join(
        self, asked: wire.Request, phase: Callable[[], Awaitable[Batch]], wait_s: float
    ) -> Batch | None:
        async def play() -> Batch:
            try:
                return await phase()
            except ConfigError:
                # The version was saved ahead of the phase, and the engine may have refused it.
                await self._save(self._version_gate.version, self._version_gate.paused)
                raise

        return await self._calls.join(asked, play, wait_s)

    def _log_fault(self, error: Exception | None) -> None:
        if error is not None:
            message = "the run has stopped, and starts again at the next call"
            self._telemetry.log.error(message, error=self._telemetry.message(error))


def _write(ledger: Ledger, state: list[Any]) -> None:
    with files.transaction(ledger.db):
        files.set_meta(ledger.db, served=codec.dumps(state))


def _write_paused_by(ledger: Ledger, name: str) -> None:
    with files.transaction(ledger.db):
        files.set_meta(ledger.db, paused_by=name)


def _tasks(rows: list[dict[str, Any]]) -> list[Any]:
    tasks: list[Any] = list(rows)
    for index, row in enumerate(rows):
        if row.keys() == {wire.READY_TASK}:
            try:
                tasks[index] = msgspec.convert(row[wire.READY_TASK], Task)
            except msgspec.ValidationError as error:
                raise ConfigError(f"tasks[{index}] is not a Task: {error}") from None
    return tasks
