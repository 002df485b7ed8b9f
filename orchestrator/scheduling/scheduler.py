"""Takes each unfinished rollout to exactly one outcome, or leaves it for the next invocation.

A slot belongs to one rollout and is free again as soon as its trajectory is handed on. Rollouts start in
task order, so open groups finish first.
"""

import asyncio
import time
from collections.abc import Callable, Iterator

import structlog

from orchestrator.config.job import JobConfig
from orchestrator.errors import Fault, StopRun
from orchestrator.ledger import records, store
from orchestrator.ledger.plan import VARIANT
from orchestrator.ledger.records import PLAYED, Assignment, Record
from orchestrator.ledger.store import Page
from orchestrator.ledger.writer import Batch, Ledger, Writer
from orchestrator.scheduling.components import Components
from orchestrator.scheduling.gates import Slots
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
        self._grading = components.grading
        self._ledger = ledger
        self._writer = writer
        self._telemetry = telemetry
        self._on_stop = on_stop
        self._stage = telemetry.stage("scheduler")
        self._stage.capacity = job.concurrency
        self._stage.queued = telemetry.planned - telemetry.outcomes.total()
        self._grading_room = Slots(job.concurrency, telemetry.stage("grading"), "graders")
        self._assignments: Iterator[Assignment] = iter(())
        self._next_page: asyncio.Task[Page | None] | None = None
        self._cancellable: dict[str, asyncio.Timeout] = {}
        self._group = asyncio.TaskGroup()
        self._stopping = False
        self.admission = asyncio.Event()
        """Cleared to hold back new rollouts."""
        self.admission.set()

    async def run(self) -> None:
        async with self._group:
            self._fetch(after=0)
            for slot in range(1, min(self._job.concurrency, self._stage.queued) + 1):
                self._group.create_task(self._slot())
                if slot % _WAVE == 0:
                    await asyncio.sleep(_WAVE_GAP_S)

    def stop(self) -> None:
        """Start no more rollouts."""
        self._stopping = True
        self.admission.set()

    def cancel(self, name: str) -> bool:
        scope = self._cancellable.pop(name, None)
        if scope is not None:
            scope.reschedule(0)
        return scope is not None

    def _fetch(self, after: int) -> None:
        self._next_page = self._group.create_task(self._ledger.call(store.unfinished, self._ledger.db, after))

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
            try:
                await self._play(assignment)
            except StopRun as reason:
                self._on_stop(reason)
            finally:
                self._stage.in_flight -= 1
            await asyncio.sleep(0)  # plug-ins that never wait must not starve the ledger or a signal

    async def _play(self, assignment: Assignment) -> None:
        task, sample = records.decode_task(assignment.task_json), assignment.key.sample
        name = rollout_id(VARIANT, task.id, sample)
        rollout = Rollout(id=name, task=task, sample=sample, variant=VARIANT, status=Outcome.CANCELLED)
        structlog.contextvars.bind_contextvars(rollout_id=name)
        if assignment.played:
            stored, rollout.seconds = await self._ledger.call(store.played, self._ledger.db, assignment.key)
            rollout.trajectory = records.decode_trajectory(stored, task)
            await self._queue_for_grading(assignment, rollout, None)
            return

        began, body = time.monotonic(), None
        try:
            async with asyncio.timeout(None) as self._cancellable[name]:
                rollout.trajectory, rollout.error = await self._player.play(task)
        except TimeoutError:
            pass
        finally:
            self._cancellable.pop(name, None)
        rollout.seconds = time.monotonic() - began
        if rollout.trajectory is not None:
            try:
                body = records.encode_trajectory(rollout.trajectory, self._telemetry.secrets)
            except ValueError as error:
                rollout.trajectory, rollout.error = None, Failure("ledger", "unstorable", str(error))

        if rollout.trajectory is None or rollout.error is not None:
            if rollout.error is not None:
                rollout.status = Outcome.FAILED
                self._stage.error(Fault("", kind=rollout.error.kind))
            await self._record(assignment, rollout, body)
            return
        self._stage.done(rollout.seconds)
        if self._grading.staged:
            row = records.row_for(assignment, rollout, self._telemetry.secrets, PLAYED)
            await self._queue_for_grading(assignment, rollout, await self._writer.put(Record(row, body)))
        else:
            (await self._grading.grade(rollout.trajectory)).apply_to(rollout)
            await self._record(assignment, rollout, body)

    async def _queue_for_grading(
        self, assignment: Assignment, rollout: Rollout, stored: Batch | None
    ) -> None:
        await self._grading_room.acquire()
        self._group.create_task(self._grade(assignment, rollout, stored))

    async def _grade(self, assignment: Assignment, rollout: Rollout, stored: Batch | None) -> None:
        assert rollout.trajectory is not None
        try:
            try:
                async with asyncio.timeout(None) as self._cancellable[rollout.id]:
                    if stored is not None:
                        await stored.committed.wait()
                    (await self._grading.grade(rollout.trajectory)).apply_to(rollout)
            except TimeoutError:
                pass
            finally:
                self._cancellable.pop(rollout.id, None)
            await self._record(assignment, rollout, None)
        except StopRun as reason:
            self._on_stop(reason)
        finally:
            self._grading_room.release()

    async def _record(self, assignment: Assignment, rollout: Rollout, body: bytes | None) -> None:
        row = records.row_for(assignment, rollout, self._telemetry.secrets)
        await self._writer.put(Record(row, body, rollout))
