"""Starts each unfinished rollout once, and hands its trajectory on to be graded and recorded.

A slot belongs to one rollout and is free again as soon as the trajectory is handed on.
"""

import asyncio
import time
from collections.abc import Callable, Sequence
from typing import Protocol

import structlog
from msgspec import structs

from orchestrator.episodes.runtime import VariantRuntime
from orchestrator.errors import Fault, StopRun
from orchestrator.ledger import images
from orchestrator.ledger.records import PENDING, Assignment, Record, Row
from orchestrator.ledger.writer import Ledger, Writer
from orchestrator.scheduling.cancellation import Cancellations
from orchestrator.scheduling.components import Components
from orchestrator.scheduling.in_flight import InFlightTable
from orchestrator.scheduling.outcome_writer import OutcomeWriter
from orchestrator.scheduling.recovery import recover_episodes
from orchestrator.scheduling.single_play import play_once
from orchestrator.telemetry import activity

# Slots start in waves, or thousands of connections at once would overflow a server's accept queue.
_WAVE = 256
_WAVE_GAP_S = 0.02


class Source(Protocol):
    """Where the scheduler takes its work from: a plan, or requests on demand."""

    endless: bool
    """Whether work may come at any time. Such a run has no plan to measure failures against."""

    @property
    def exhausted(self) -> bool: ...

    async def run(self, changed: Callable[[], None]) -> None:
        """Until cancelled. Calls `changed` when `take` or `exhausted` may answer otherwise."""

    def take(self) -> tuple[VariantRuntime, Assignment] | None:
        """The rollout to start next, or None if there is none right now."""

    def wanted(self, assignment: Assignment) -> bool:
        """False if it was withdrawn before it began."""

    def left(self, runtime: VariantRuntime) -> None:
        """A rollout that was taken has left its slot."""

    def committed(self, rows: Sequence[Row]) -> None:
        """These outcomes are in the ledger."""


class Scheduler:
    """Keeps up to `concurrency` rollouts in flight, taken from a `Source`, until that is empty or `stop`."""

    def __init__(
        self,
        components: Components,
        source: Source,
        ledger: Ledger,
        writer: Writer,
        on_stop: Callable[[VariantRuntime, StopRun], None],
    ) -> None:
        self._source = source
        self._executor = components.executor
        self._ledger, self._writer = ledger, writer
        self._on_stop = on_stop
        self._runtimes = components.runtimes
        self._stage = components.telemetry.stage("scheduler")
        self._stage.capacity = self._free = components.job.concurrency
        self._tasks = asyncio.TaskGroup()  # not anyio's, which costs too much for each rollout
        self._stopping = self._held = False
        self._changed = asyncio.Event()
        self.before_start: Callable[[], None] | None = None
        """May stop the scheduler."""
        self.cancellations = Cancellations()
        self.in_flight = InFlightTable(self.cancellations, components.telemetry.message)
        components.telemetry.oldest_age = self.in_flight.oldest_age
        self._outcomes = OutcomeWriter(components, ledger, writer, self._tasks, self.in_flight, on_stop)
        if not source.endless:  # on demand, somebody waits for each outcome
            self._outcomes.await_first_replies(components.runtimes)

    async def run(self) -> None:
        await self._outcomes.start()
        for runtime in self._runtimes:
            await recover_episodes(runtime, self._ledger, self._on_stop)
        async with self._tasks:
            in_wave = 0
            while not self._stopping:
                if self._free and (first := self._take()):
                    self._free -= 1
                    self._outcomes.idle = False
                    self._tasks.create_task(self._slot(first))
                    if (in_wave := in_wave + 1) % _WAVE == 0:
                        await asyncio.sleep(_WAVE_GAP_S)
                elif self._stopping or self._source.exhausted:
                    break
                else:
                    in_wave = 0
                    self._changed.clear()
                    if self._source.endless and self._free == self._stage.capacity and not self._held:
                        self._outcomes.idle = True
                        self._outcomes.review_unplayed()
                    await self._changed.wait()
        if not self._stopping:
            self._outcomes.stop_those_without_room()
            self._outcomes.idle = True
            self._outcomes.review_unplayed()

    def wake(self) -> None:
        self._changed.set()

    def hold(self, held: bool) -> None:
        """Keep new rollouts back, or let them start again."""
        self._held = held
        self.wake()

    def stop(self) -> None:
        """Start no more rollouts."""
        self._stopping = True
        self.wake()

    def _take(self) -> tuple[VariantRuntime, Assignment] | None:
        if self.before_start is not None:
            self.before_start()
        if self._stopping or self._held or (taken := self._source.take()) is None:
            return None
        self._stage.queued -= 1
        taken[0].queued -= 1
        return taken

    async def _slot(self, taken: tuple[VariantRuntime, Assignment] | None) -> None:
        while taken is not None:
            runtime, assignment = taken
            self._stage.in_flight += 1
            activity.current.set(started := self.in_flight.enter(runtime, assignment))
            structlog.contextvars.bind_contextvars(rollout_id=started.id)
            try:
                # Only rollouts in flight hold their pictures.
                if assignment.task_json.find(images.STORED) >= 0:
                    task_json = await self._ledger.call(
                        images.load_json, self._ledger.db, assignment.task_json
                    )
                    assignment = structs.replace(assignment, task_json=task_json)
                if assignment.status != PENDING:
                    await self._outcomes.resume(runtime, assignment)
                elif self._executor is not None:
                    record = await self._play(runtime, assignment, started.id)
                    await self._outcomes.finish(runtime, assignment, record)
            except StopRun as reason:
                self._on_stop(runtime, reason)
            finally:
                self._stage.in_flight -= 1
                self.in_flight.leave(started)
                self._source.left(runtime)
            await asyncio.sleep(0)  # plug-ins that never wait must not starve the ledger or a signal
            taken = self._take()
        self._free += 1
        self.wake()

    async def _play(self, runtime: VariantRuntime, assignment: Assignment, name: str) -> Record:
        assert self._executor is not None
        if not self._source.wanted(assignment):
            return _cancelled(assignment)
        try:
            with self.cancellations.open(name):
                if runtime.plays_once:
                    record = await play_once(self._executor, runtime, assignment, self._ledger, self._writer)
                else:
                    record = await self._executor.play(runtime, assignment)
        finally:
            cancelled = self.cancellations.close(name)
        if cancelled:
            return _cancelled(assignment)
        if record.row.stop_reason is not None:
            self._stage.done(record.row.seconds)
        else:
            self._stage.error(Fault("", kind=record.row.kind))
        return record


def _cancelled(assignment: Assignment) -> Record:
    return Record(assignment.row("cancelled", finished=time.time()), None)
