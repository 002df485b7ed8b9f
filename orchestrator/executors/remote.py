"""Plays rollouts in workers, and stores what they send back without parsing it."""

import asyncio
import contextlib
import contextvars
import functools
import itertools
import sys
import time
from collections.abc import Coroutine, Mapping, Sequence
from typing import Any, cast

from msgspec import Struct

from orchestrator.calls.resources import Resources
from orchestrator.calls.throttle import Throttle
from orchestrator.config.executor import RayConfig, WorkersSection
from orchestrator.environments.pool import SessionPool
from orchestrator.episodes.builder import VariantPlan
from orchestrator.episodes.outcomes import failed
from orchestrator.episodes.runtime import VariantRuntime
from orchestrator.errors import Fault, StopRun, as_fault
from orchestrator.executors import logs, shipping, wire
from orchestrator.executors.crashes import RemoteRollout
from orchestrator.executors.placement import Placement, RolloutState, SessionQuota, WorkerState
from orchestrator.executors.process import ProcessLink
from orchestrator.executors.recovery import CrashRecovery
from orchestrator.executors.shared_limits import SharedThrottle, SharedVersionGate
from orchestrator.executors.worker_pool import Worker, WorkerPool
from orchestrator.ledger.records import PENDING, Assignment, Record
from orchestrator.telemetry import activity
from orchestrator.telemetry.snapshots import Merger
from orchestrator.types import Failure, rollout_id
from orchestrator.util.concurrency import cancel_all

TICK_S = 0.5


class RemoteExecutor:
    """Places rollouts on workers, and answers the workers' requests for what the coordinator owns.

    A rollout whose worker is lost is played again. It fails only if it keeps killing a worker that it has
    to itself. If workers die whatever they play, the run stops and the rollouts stay pending.
    """

    def __init__(
        self,
        config: WorkersSection,
        runtimes: Sequence[VariantRuntime],
        plans: list[VariantPlan],
        throttles: Mapping[int, Throttle],
        pools: Mapping[int, SessionPool],
        resources: Resources,
    ) -> None:
        self._config = config
        self._runtimes = runtimes
        self._plans = plans
        self._pools = pools
        self._background = resources.background
        self._telemetry = telemetry = resources.telemetry
        self._indices = {runtime: index for index, runtime in enumerate(runtimes)}
        longest_rollout_s = max(runtime.job.rollout_timeout_s for runtime in runtimes)
        self._workers = WorkerPool(config, self, resources, longest_rollout_s)
        self.version_gate = SharedVersionGate(self._workers.broadcast, resources.clock)
        concurrency = resources.concurrency
        self._throttles = {
            index: SharedThrottle(index, throttle, concurrency, self._workers.broadcast)
            for index, throttle in throttles.items()
        }
        self._quotas: dict[int, SessionQuota] = {}
        for plan, runtime in zip(plans, runtimes, strict=True):
            most, stage = runtime.job.environment.max_sessions, telemetry.stage("sessions", plan.pool_name)
            stage.capacity = min(concurrency, most or concurrency)
            telemetry.sessions(plan.pool_name)
            telemetry.stage("environment", plan.pool_name)
            self._quotas[plan.pool] = SessionQuota(plan.pool, None if plan.pool in pools else most, stage)
        self._placement = Placement(list(self._quotas.values()), self._start, self._trim)
        self._merger = Merger(telemetry)
        self._numbers = itertools.count()
        self.rollouts: dict[int, RemoteRollout] = {}
        self._recovery = CrashRecovery(self, runtimes, self._placement, telemetry)
        self._had_workers_at = 0.0
        self._stack = contextlib.AsyncExitStack()

    async def start(self) -> None:
        """Raises `ConfigError` if the workers cannot play this job. Call `aclose` either way."""
        config, secrets = self._config, self._telemetry.secrets
        jobs = [runtime.job for runtime in self._runtimes]
        packed = shipping.pack(jobs, [plan.staged for plan in self._plans])
        names = [name for job in jobs for name in shipping.secret_names(job)]
        variables = {name: value for name in names if (value := secrets.read(name))}
        if isinstance(config, RayConfig):
            from orchestrator.executors.cluster import open_cluster

            variables |= {name: secrets.read(name, needed_by="executor.env") or "" for name in config.env}
            cluster = open_cluster(config, jobs, packed, self._telemetry)
            launch = await self._stack.enter_async_context(cluster)
        else:
            variables, launch = dict(secrets.variables), functools.partial(ProcessLink.start, sys.path)
        self._stack.push_async_callback(self._workers.aclose)
        setup = wire.Setup(self._plans, packed.jobs, variables, list(secrets.variables), logs.log_levels())
        await self._workers.start(launch, setup)
        self._had_workers_at = time.monotonic()
        self._stack.push_async_callback(cancel_all, self._background.start(self._tick()))

    async def aclose(self) -> None:
        await self._stack.aclose()

    async def play(self, runtime: VariantRuntime, assignment: Assignment) -> Record:
        crashing = self._recovery.crashing_tasks
        crashes = bool(crashing) and assignment.key[:2] in crashing
        rollout = self.add(self._indices[runtime], assignment, alone=crashes)
        if crashes:
            rollout.first_death = 0  # so that it is never held back
        rollout.activity = notes = activity.own()
        notes.elsewhere = rollout
        self._placement.submit(rollout)
        try:
            return await rollout.record
        finally:
            notes.elsewhere = None
            if rollout.number in self.rollouts:
                self._withdraw(rollout)

    def held_up(self, runtime: VariantRuntime) -> bool:
        """Whether one more rollout of this variant would only wait, here or in a worker."""
        index = self._indices[runtime]
        plan = self._plans[index]
        return (
            self._throttles[plan.throttle].throttle.held_up
            or (plan.pool in self._pools and self._pools[plan.pool].held_up)
            or self._placement.has_queue(self._quotas[plan.pool])
            or any(index in worker.held_up for worker in self._workers.ready)
        )

    def forget_faults(self) -> None:
        self._had_workers_at = time.monotonic()
        self._workers.broadcast(wire.ForgetFaults())

    def joined(self, worker: Worker) -> None:
        self.version_gate.greet(worker, worker.send)
        for shared in self._throttles.values():
            worker.send(shared.state)
        for quota in self._quotas.values():
            worker.send(wire.SessionsOpen(quota.pool, bool(quota.with_sessions)))
        self._placement.join(worker)

    def heard(self, worker: Worker, message: Struct) -> None:
        match message:
            case wire.Played(number, columns, body) if number in worker.rollouts:
                rollout = self.rollouts[number]
                row = rollout.assignment.row(*columns)
                if row.stop_reason is not None:
                    self._recovery.triages[rollout.runtime].episode_ended(rollout)
                self._finish(rollout, Record(row, body))
            case wire.Spent(runtime, tokens, model):
                usage = self._runtimes[runtime].usage
                (usage.policy if model is None else usage.of_role(model)).add(tokens)
            case wire.CallEvent(throttle):
                self._throttles[throttle].hear(worker, message)
            case wire.Ask(number, request, asker):
                context = contextvars.Context()
                if asker in self.rollouts:  # so that a limit which holds it here is noted
                    context.run(activity.current.set, self.rollouts[asker].activity)
                task = asyncio.create_task(self._serve(worker, request), context=context)
                worker.asks[number] = task
                task.add_done_callback(functools.partial(self._answer, worker, number))
            case wire.ReturnSession():
                worker.leases.give_back(message)
            case wire.Report(snapshot, answers, held_up):
                self._merger.merge(worker, snapshot)
                worker.held_up = held_up
                for throttle, count in answers.items():
                    self._throttles[throttle].answers += count
            case wire.Doings():
                worker.last_report.hear(message)
            case wire.CancelAsk(number) if number in worker.asks:
                worker.asks[number].cancel()
            case wire.Paused() | wire.Drained() | wire.Doubt():
                self.version_gate.hear(worker, message)
            case wire.Stopped(number, reason) if number in worker.rollouts:
                self._finish(self.rollouts[number], reason)
            case wire.Unpicklable(number, problem) if number in worker.rollouts:
                self.fail(self.rollouts[number], Fault(problem, kind="unstorable"))
            case wire.Returned(number) if number in worker.rollouts:
                self._placement.send_back(worker.rollouts[number])
            case wire.SessionsOpen(pool, any_open):
                self._note_sessions(worker, self._quotas[pool], any_open)
            case wire.SessionRefused(pool, usable):
                self._placement.session_refused(worker, self._quotas[pool], usable)
            case wire.Trimmed(pool, count):
                self._placement.trimmed(worker, self._quotas[pool], count)

    def leaving(self, worker: Worker) -> None:
        self._placement.close(worker)

    def left(self, worker: Worker, how: str) -> None:
        for task in worker.asks.values():
            task.cancel()
        worker.leases.discard_all()
        for shared in self._throttles.values():
            shared.forget(worker)
        for quota in self._quotas.values():
            self._note_sessions(worker, quota, False)
        self.version_gate.forget(worker)
        self._merger.forget(worker)
        lost = cast("list[RemoteRollout]", self._placement.leave(worker))
        self._recovery.worker_lost(lost, how)
        self._placement.free_slots(worker)

    def add(self, index: int, assignment: Assignment, *, alone: bool) -> RemoteRollout:
        quota = self._quotas[self._plans[index].pool]
        rollout = RemoteRollout(next(self._numbers), quota, assignment=assignment, runtime=index)
        rollout.batch_limit = 1 if alone else 0
        self.rollouts[rollout.number] = rollout
        return rollout

    def _start(self, state: RolloutState, worker: WorkerState, new_slot: bool) -> None:
        rollout = self.rollouts[state.number]
        rollout.deaths_before, assignment = self._recovery.triages[rollout.runtime].deaths, rollout.assignment
        name = rollout_id(self._runtimes[rollout.runtime].name, assignment.task_id, assignment.key.sample)
        play = wire.Play(
            rollout.number, rollout.runtime, name, assignment.key.sample, assignment.task_json, new_slot
        )
        rollout.last_report = cast("Worker", worker).last_report
        play.group = assignment.key.task
        play.own_turn_limit = self._runtimes[rollout.runtime].own_turn_limit
        cast("Worker", worker).send(play)

    def _trim(self, worker: WorkerState, pool: int, slots: int) -> None:
        cast("Worker", worker).send(wire.Trim(pool, slots))

    def _note_sessions(self, worker: Worker, quota: SessionQuota, any_open: bool) -> None:
        before = bool(quota.with_sessions)
        (quota.with_sessions.add if any_open else quota.with_sessions.discard)(worker)
        if bool(quota.with_sessions) != before:
            self._workers.broadcast(wire.SessionsOpen(quota.pool, not before))

    def _withdraw(self, rollout: RemoteRollout, error: BaseException | None = None) -> None:
        if rollout.worker is not None:
            cast("Worker", rollout.worker).send(wire.Cancel(rollout.number))
        self._recovery.triages[rollout.runtime].held.discard(rollout)
        self._finish(rollout, error)

    def _finish(self, rollout: RemoteRollout, outcome: Record | BaseException | None) -> None:
        del self.rollouts[rollout.number]
        self._placement.remove(rollout)
        if outcome is None or rollout.record.cancelled():
            return
        if isinstance(outcome, Record):
            rollout.record.set_result(outcome)
        else:
            rollout.record.set_exception(outcome)

    def fail(self, rollout: RemoteRollout, fault: Fault) -> None:
        self._telemetry.stage("scheduler").note("rollout failed", fault)
        result = failed(Failure("executor", fault.kind, self._telemetry.message(fault)))
        row = rollout.assignment.row(PENDING, version=self.version_gate.version)
        self._finish(rollout, Record(result.onto(row), None))

    def stop(self, rollouts: list[RemoteRollout], reason: str, kind: str) -> None:
        for rollout in rollouts:
            self._withdraw(rollout, StopRun(reason, kind=kind))

    def _serve(self, worker: Worker, request: wire.Request) -> Coroutine[Any, Any, Any]:
        if isinstance(request, wire.Permit):
            return self._throttles[request.throttle].permit(worker, request)
        if isinstance(request, wire.LeaseSession):
            return worker.leases.acquire(self._pools[request.pool])
        return worker.leases.call(request)

    def _answer(self, worker: Worker, number: int, task: asyncio.Task[Any]) -> None:
        del worker.asks[number]
        error = Fault("the call was cancelled") if task.cancelled() else task.exception()
        if error is None:
            worker.send(wire.Answer(number, task.result()))
        else:
            worker.send(wire.Answer(number, fault=as_fault(error)))

    async def _tick(self) -> None:
        while True:
            await asyncio.sleep(TICK_S)
            self._placement.tick()
            for shared in self._throttles.values():
                shared.tick()
            await self._recovery.review()
            self._telemetry.workers.recent_lag = self._merger.lag
            if self._workers.ready or not self.rollouts:
                self._had_workers_at = time.monotonic()
            elif (waited := time.monotonic() - self._had_workers_at) > self._config.start_timeout_s:
                advice = "Fix the cause, or raise executor.start_timeout_s to wait longer."
                reason = f"no worker for {waited:.0f} s. {self._workers.last_loss}. {advice}"
                self.stop(list(self.rollouts.values()), reason, "no_workers")
