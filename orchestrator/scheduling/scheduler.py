"""Starts each unfinished rollout once, and hands its trajectory on to be graded and recorded.

A slot belongs to one rollout and is free again as soon as the trajectory is handed on. Rollouts start in
task order, so open groups finish first.
"""

import asyncio
import time
from collections.abc import Callable, Iterator

import structlog

from orchestrator.config.job import JobConfig
from orchestrator.errors import Fault, StopRun
from orchestrator.ledger import bodies, records, store
from orchestrator.ledger.plan import VARIANT
from orchestrator.ledger.records import PENDING, Assignment
from orchestrator.ledger.store import Page
from orchestrator.ledger.writer import Ledger, Writer
from orchestrator.scheduling.cancellation import Cancellations
from orchestrator.scheduling.components import Components
from orchestrator.scheduling.finisher import Finisher
from orchestrator.telemetry.stats import Telemetry
from orchestrator.types import Failure, Outcome, Rollout, rollout_id

# Slots start in waves, or thousands of connections at once would overflow a server's accept queue.
_WAVE = 256
_WAVE_GAP_S = 0.02


class Scheduler:
    def __init__(
        self,
        job: JobConfig,
        components: Components,
        ledger: Ledger,
        writer: Writer,
        telemetry: Telemetry,
        on_stop: Callable[[StopRun], None],
    ) -> None:
        self._job = job
        self._player = components.player
        self._ledger = ledger
        self._secrets = telemetry.secrets
        self._on_stop = on_stop
        self._stage = telemetry.stage("scheduler")
        self._stage.capacity = job.concurrency
        self._stage.queued = telemetry.planned - telemetry.outcomes.total()
        self._assignments: Iterator[Assignment] = iter(())
        self._next_page: asyncio.Task[Page | None] | None = None
        self._tasks = asyncio.TaskGroup()
        self._stopping = False
        self.cancellations = Cancellations()
        self._finisher = Finisher(
            job, components.grading, ledger, writer, telemetry, self._tasks, self.cancellations, on_stop
        )
        self.admission = asyncio.Event()
        """Cleared to hold back new rollouts."""
        self.admission.set()

    async def run(self) -> None:
        async with self._tasks:
            self._fetch(after=0)
            for slot in range(1, min(self._job.concurrency, self._stage.queued) + 1):
                self._tasks.create_task(self._slot())
                if slot % _WAVE == 0:
                    await asyncio.sleep(_WAVE_GAP_S)

    def stop(self) -> None:
        """Start no more rollouts."""
        self._stopping = True
        self.admission.set()

    def _fetch(self, after: int) -> None:
        self._next_page = self._tasks.create_task(self._ledger.call(store.unfinished, self._ledger.db, after))

    async def _next(self) -> Assignment | None:
        while not self._stopping:
            if not self.admission.is_set():
                await self.admission.wait()
            elif (assignment := next(self._assignments, None)) is not None:
                return assignment
            elif (fetching := self._next_page) is None:
                break
            else:
                page = await fetching
                if fetching is self._next_page:  # the first slot to wake turns the page for all
                    self._assignments, self._next_page = iter(page or ()), None
                    if page is not None:
                        self._fetch(page.last)
        return None

    async def _slot(self) -> None:
        while (assignment := await self._next()) is not None:
            self._stage.queued -= 1
            self._stage.in_flight += 1
            task, sample = records.decode_task(assignment.task_json), assignment.key.sample
            name = rollout_id(VARIANT, task.id, sample)
            rollout = Rollout(id=name, task=task, sample=sample, variant=VARIANT, status=Outcome.CANCELLED)
            structlog.contextvars.bind_contextvars(rollout_id=name)
            try:
                if assignment.status != PENDING:
                    await self._finisher.resume(assignment, rollout)
                elif self._player is not None:
                    await self._finisher.finish(assignment, rollout, await self._play(rollout))
            except StopRun as reason:
                self._on_stop(reason)
            finally:
                self._stage.in_flight -= 1
            await asyncio.sleep(0)  # plug-ins that never wait must not starve the ledger or a signal

    async def _play(self, rollout: Rollout) -> bytes | None:
        """Fill in the trajectory or the failure, and return the trajectory as it is stored."""
        assert self._player is not None
        began, body = time.monotonic(), None
        async with self.cancellations.scope(rollout.id) as scope:
            for _ in range(self._job.member_tries):
                rollout.trajectory, rollout.error = await self._player.play(rollout.task)
                if rollout.error is None:
                    break
        rollout.seconds = time.monotonic() - began
        if scope.cancelled:
            rollout.trajectory = rollout.error = None
            return None
        try:
            assert rollout.trajectory is not None
            body = bodies.encode_trajectory(rollout.trajectory, self._secrets)
        except ValueError as error:
            rollout.trajectory, rollout.error = None, Failure("ledger", "unstorable", str(error))
        if rollout.error is None:
            self._stage.done(rollout.seconds)
        else:
            rollout.status = Outcome.FAILED
            self._stage.error(Fault("", kind=rollout.error.kind))
        return body
