"""One invocation of a run: wires the scheduler, the ledger and the feedback queue, and winds them down.

However it ends, work stops first, then delivery, and the ledger last, so that nothing finished is lost.
"""

import asyncio
from collections import Counter
from collections.abc import Callable, Coroutine, Sequence
from typing import Any

from orchestrator.analysis.summary import Summary
from orchestrator.config.job import JobConfig
from orchestrator.errors import StopRun
from orchestrator.feedback.dispatcher import Dispatcher
from orchestrator.ledger.records import Record
from orchestrator.ledger.writer import Ledger, Writer
from orchestrator.scheduling.components import Components
from orchestrator.scheduling.gates import cancel_all
from orchestrator.scheduling.limits import FailureBudget
from orchestrator.scheduling.scheduler import Scheduler
from orchestrator.telemetry.stats import Telemetry
from orchestrator.types import Outcome, Rollout


class Run:
    def __init__(
        self, job: JobConfig, components: Components, ledger: Ledger, telemetry: Telemetry, so_far: Summary
    ) -> None:
        self._job = job
        self._telemetry = telemetry
        telemetry.planned = so_far.planned
        telemetry.outcomes = Counter(scored=so_far.scored, failed=so_far.failed, cancelled=so_far.cancelled)
        telemetry.failures = Counter({(f.stage, f.kind): f.count for f in so_far.failures})
        telemetry.reward_total = (so_far.mean_reward or 0.0) * so_far.scored
        # A regrade wastes no task by going on.
        rate = job.max_failure_rate if components.player else 1.0
        self._budget = FailureBudget(rate, so_far.planned, so_far.failed, job.rollouts_per_task)
        self._writer = Writer(ledger, telemetry, job.concurrency, self._committed)
        self.scheduler = Scheduler(job, components, ledger, self._writer, telemetry, self.stop)
        self._dispatchers = [
            Dispatcher(sink, config, ledger, self._writer, telemetry, so_far.feedback[config.label])
            for config, sink in components.sinks
        ]
        self._stopping = asyncio.Event()
        self._reason: StopRun | None = None
        self.on_result: Callable[[Rollout], None] | None = None

    def stop(self, reason: StopRun | None = None) -> None:
        """Start nothing new, give what is under way `grace_s` to finish, and leave the rest pending."""
        if not self._stopping.is_set():
            self._reason = reason
            self._stopping.set()
            self.scheduler.stop()

    async def execute(self) -> None:
        """Raises `StopRun` if a fault stopped the run."""
        writer = asyncio.create_task(self._writer.run())
        services = [asyncio.create_task(d.run()) for d in self._dispatchers]
        services.append(asyncio.create_task(self._telemetry.watch_loop()))
        self._check_budget()
        work = asyncio.create_task(self._work())
        stopping = asyncio.create_task(self._stopping.wait())
        vital = [work, writer, *services]  # any of these but `work` ends only by breaking
        try:
            await asyncio.wait([*vital, stopping], return_when=asyncio.FIRST_COMPLETED)
            await asyncio.wait(vital, timeout=self._job.grace_s, return_when=asyncio.FIRST_COMPLETED)
        finally:
            self.scheduler.stop()
            await _uninterrupted(self._wind_down(writer, work, stopping, *services))
        for task in (writer, work, *services):
            if not task.cancelled() and (error := task.exception()):
                while isinstance(error, BaseExceptionGroup):
                    error = error.exceptions[0]
                raise error
        if self._reason is not None:
            raise StopRun(self._telemetry.message(self._reason), kind=self._reason.kind)

    async def _work(self) -> None:
        await self.scheduler.run()
        await self._writer.flushed()
        for dispatcher in self._dispatchers:
            await dispatcher.drained(self._stopping)

    async def _wind_down(self, writer: asyncio.Task[None], *others: asyncio.Task[Any]) -> None:
        await cancel_all(*others)
        self._writer.finish()
        await asyncio.wait([writer])

    def _committed(self, records: Sequence[Record]) -> None:
        telemetry = self._telemetry
        for row, _, rollout in records:
            if rollout is None:
                continue
            telemetry.outcomes[row.status] += 1
            telemetry.finished_here += 1
            if row.reward is not None:
                telemetry.reward_total += row.reward
                telemetry.rewards.observe(row.reward)
                telemetry.stop_reasons[row.stop_reason or ""] += 1
            elif rollout.error is not None:
                telemetry.failures[rollout.error.stage, rollout.error.kind] += 1
            self._budget.record(failed=rollout.status is Outcome.FAILED)
            if self.on_result is not None:
                self.on_result(rollout)
        if records:
            for dispatcher in self._dispatchers:
                dispatcher.committed(records)
            self._check_budget()

    def _check_budget(self) -> None:
        # With nothing left to start there is nothing to save, and feedback should still be delivered.
        if self._telemetry.stage("scheduler").queued and (spent := self._budget.spent()):
            advice = "Mend the cause and run again with --retry-failed, or raise max_failure_rate."
            self.stop(StopRun(f"{spent}. {advice}", kind="failure_budget"))


async def _uninterrupted(work: Coroutine[Any, Any, None]) -> None:
    """Finish `work` even if the caller is cancelled meanwhile, and pass the cancellation on afterwards."""
    task, cancelled = asyncio.create_task(work), None
    while not task.done():
        try:
            await asyncio.shield(task)
        except asyncio.CancelledError as error:
            cancelled = error
    if cancelled is not None:
        raise cancelled
