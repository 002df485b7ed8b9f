"""One invocation of a run: wires the scheduler, the ledger and the feedback queue, and winds them down.

However it ends, work stops first, then delivery, and the ledger last, so that nothing finished is lost.
"""

import asyncio
import functools
from collections.abc import Callable, Sequence

from orchestrator.analysis.summary import Summary
from orchestrator.delivery.writer_and_dispatchers import WriterAndDispatchers
from orchestrator.episodes.runtime import VariantRuntime
from orchestrator.errors import StopRun
from orchestrator.ledger import spending, stops
from orchestrator.ledger.records import Record, Row
from orchestrator.ledger.writer import LEDGER_FAULTS, Ledger
from orchestrator.scheduling.components import Components
from orchestrator.scheduling.progress import RunProgress
from orchestrator.scheduling.scheduler import Scheduler, Source
from orchestrator.util.background import Background
from orchestrator.util.concurrency import uninterrupted_exit

_MOST_REASONS = 5
_NOTE_EVERY_S = 1.0


class Run:
    """Does a source's work until it is finished, stopped or broken by a fault, which `check` then raises."""

    def __init__(self, components: Components, source: Source, ledger: Ledger, so_far: Summary) -> None:
        components.forget_faults()
        self._runtimes = components.runtimes
        self._job = job = components.job
        self._source = source
        self._plugin_tasks = components.resources.background
        self._telemetry = telemetry = components.telemetry
        self._plays = components.executor is not None
        self.progress = RunProgress(self._runtimes, telemetry, so_far, endless=source.endless)
        self._ledger, self._noted = ledger, self.progress.tokens_used()
        self._noted_stops = {own.name: own.stopped for own in so_far.variants if own.stopped}
        self._results = WriterAndDispatchers(
            ledger, telemetry, components.sinks, so_far.feedback, job.concurrency, self._committed
        )
        self._results.writer.tokens_used = self.progress.tokens_beyond_rows
        self.scheduler = Scheduler(components, source, ledger, self._results.writer, self._stop_runtime)
        self._budget_checked = False
        spends = self._plays or any(runtime.job.judge_models for runtime in self._runtimes)
        if spends and (job.budget.tokens or job.budget.cost):
            self.scheduler.before_start = self._check_budget
        self._forwarders = {
            runtime: runtime.episode_runner.forwarder
            for runtime in self._runtimes
            if runtime.episode_runner and runtime.episode_runner.forwarder
        }
        self._scheduling: asyncio.Task[None] | None = None
        self.stopping = asyncio.Event()
        self._reason: StopRun | None = None
        self.on_outcomes: Callable[[Sequence[Row]], None] | None = None
        self.task: asyncio.Task[None] | None = None
        self.error: Exception | None = None

    def start(self, background: Background) -> asyncio.Task[None]:
        """The task never raises, so that a fault ends only this run and not its engine."""
        self.task = background.start(self._execute())
        return self.task

    def check(self) -> None:
        """Once the task is done: raises the fault that stopped the run or one of its variants, if any."""
        if self.error is not None:
            raise self.error
        if self.task is not None:
            self.task.result()

    def stop(self, reason: StopRun | None = None) -> None:
        """Start nothing new, give what is under way `grace_s` to finish, and leave the rest pending."""
        if not self.stopping.is_set():
            self._reason = reason or self._reason
            self.stopping.set()
            self.scheduler.stop()

    def abandon(self) -> None:
        """Like `stop`, but rollouts are cancelled at once. Only feedback gets `grace_s`."""
        self.stop()
        if self._scheduling is not None:
            self._scheduling.cancel()

    async def _execute(self) -> None:
        try:
            async with uninterrupted_exit() as stack:
                stack.push_async_exit(self._take_last_notes)
                for forwarder in self._forwarders.values():
                    stack.push_async_callback(forwarder.wind_down)
                delivery = await stack.enter_async_context(self._results.running())
                work = await stack.enter_async_context(Background())
                stack.callback(self.scheduler.stop)
                work.start(delivery.watch())
                work.start(self._plugin_tasks.watch())
                work.start(self._telemetry.watch_loop())
                work.start(self._source.run(self.scheduler.wake))
                work.start(self._keep_taking_notes())
                self._check_failure_rates()
                self._scheduling = work.start(self.scheduler.run())
                # If any task fails, these two are cancelled, and leaving the block raises its error.
                ends = [work.start(self._finished(self._scheduling)), work.start(self._grace_over())]
                await asyncio.wait(ends, return_when=asyncio.FIRST_COMPLETED)
            if reason := self._reason or self._runtimes_reason():
                raise StopRun(self._telemetry.message(reason), kind=reason.kind)
        except Exception as error:
            self.error = error

    async def _finished(self, scheduling: asyncio.Task[None]) -> None:
        await asyncio.wait([scheduling])
        await self._results.writer.flushed()
        for forwarder in self._forwarders.values():
            await forwarder.drained()
        for dispatcher in self._results.dispatchers:
            await dispatcher.drained(self.stopping)

    async def _keep_taking_notes(self) -> None:
        while True:
            await asyncio.sleep(_NOTE_EVERY_S)
            await self._note_tokens()
            await self._note_stops()

    async def _take_last_notes(self, failure: object, *_: object) -> None:
        if failure is None:  # otherwise the ledger may be damaged, or no longer ours
            await self._note_tokens()
            await self._note_stops()

    async def _note_tokens(self) -> None:
        """Episodes that never reach the ledger are paid for too, so budgets must remember them."""
        if (used := self.progress.tokens_used()) != self._noted:
            await self._ledger.call(spending.note_usage, self._ledger.db, used)
            self._noted = used

    async def _note_stops(self) -> None:
        """So that a report can say why a variant has no results."""
        causes = {
            runtime.name: self._telemetry.message(reason)
            for runtime in self._runtimes
            if (reason := runtime.stopped or self._reason) and reason.kind not in LEDGER_FAULTS
        }
        if self._plays and causes != self._noted_stops:
            await self._ledger.call(stops.note, self._ledger.db, causes)
            self._noted_stops = causes

    async def _grace_over(self) -> None:
        await self.stopping.wait()
        await asyncio.sleep(self._job.grace_s)

    def _stop_runtime(self, runtime: VariantRuntime, reason: StopRun) -> None:
        """The other variants of a sweep go on. On demand all stop, since a batch may need any of them."""
        if runtime.stopped is not None:
            return
        runtime.stopped = reason
        message = runtime.tally.stopped = self._telemetry.message(reason)
        if len(self._runtimes) == 1 or self._source.endless or reason.kind in LEDGER_FAULTS:
            self.stop(reason)
        elif all(other.stopped for other in self._runtimes):
            self.stop()
        else:
            self._telemetry.log.warning("a variant has stopped", variant=runtime.name, error=message)
            self.scheduler.wake()

    def _runtimes_reason(self) -> StopRun | None:
        names: dict[tuple[str, str], list[str]] = {}
        for runtime in self._runtimes:
            if runtime.stopped is not None:
                names.setdefault((runtime.stopped.kind, str(runtime.stopped)), []).append(runtime.name)
        lines = [
            f"{first}{f' and {len(others)} more' if others else ''}: {message}"
            for (_, message), (first, *others) in names.items()
        ]
        return StopRun("\n".join(lines[:_MOST_REASONS]), kind=next(iter(names))[0]) if names else None

    def _committed(self, records: Sequence[Record]) -> None:
        if not records:
            return
        rows = [row for row, _ in records if row.final]
        self.progress.record(rows)
        self._source.committed(rows)
        for runtime, forwarder in self._forwarders.items():
            for row in rows:
                forwarder.committed(row, functools.partial(self._stop_runtime, runtime))
        if self.on_outcomes is not None:
            self.on_outcomes(rows)
        for dispatcher in self._results.dispatchers:
            dispatcher.committed(records)
        self._check_failure_rates()

    def _check_failure_rates(self) -> None:
        if not self._plays:  # a regrade wastes no task by going on
            return
        for runtime, reason in self.progress.over_failure_rate():
            self._stop_runtime(runtime, reason)

    def _check_budget(self) -> None:
        """Adds up every variant, so the slots that start side by side share one check."""
        if self._budget_checked or self._reason or not any(runtime.queued for runtime in self._runtimes):
            return
        self._budget_checked = True
        asyncio.get_running_loop().call_soon(setattr, self, "_budget_checked", False)
        if spent := self.progress.over_budget():
            # What is under way is paid for, so it may take as long as it needs.
            self._reason = spent
            self.scheduler.stop()
