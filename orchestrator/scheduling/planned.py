"""Feeds the scheduler a run's plan, from the ledger, a page at a time.

Endpoints share the slots evenly, but one whose calls are already waiting gets no more while another can use
them. The variants of one endpoint advance at the same pace, each in task order, so open groups finish first.
Beside a slow model or grader, the others on its endpoint still get at least half of their even share.
"""

import asyncio
import math
from collections import defaultdict, deque
from collections.abc import Callable, Sequence

from orchestrator.episodes.runtime import VariantRuntime
from orchestrator.ledger import precision, store
from orchestrator.ledger.records import Assignment, Row
from orchestrator.ledger.store import OpenTask
from orchestrator.ledger.writer import Ledger
from orchestrator.scheduling.components import Components
from orchestrator.scheduling.pacing import Pacer
from orchestrator.util.background import Background


class _VariantQueue:
    """One variant's unstarted rollouts, as far as they have been read from the ledger."""

    def __init__(self, runtime: VariantRuntime) -> None:
        self.runtime = runtime
        self.ready: deque[Assignment] = deque()
        self.tasks: deque[OpenTask] = deque()
        self.last_begun = 0
        self.last_planned = math.inf
        self.has_more_pages = True
        self.cutting = False
        self.low_water = 0
        self.needs_page = asyncio.Event()
        self.new_outcomes = asyncio.Event()

    @property
    def has_work(self) -> bool:
        return bool(self.ready or self.tasks or self.has_more_pages) and self.runtime.stopped is None

    @property
    def progress(self) -> float:
        runtime = self.runtime
        return (runtime.planned - runtime.queued) / runtime.job.rollouts_per_task

    def take(self) -> Assignment | None:
        while not self.ready and self.tasks:
            task = self.tasks.popleft()
            self.last_begun = task.no
            self.ready.extend(task.assignments())
            if len(self.tasks) == self.low_water:
                self.needs_page.set()
        return self.ready.popleft() if self.ready else None


class PlannedWork:
    """The `Source` of a planned run. It offers each unfinished rollout once, reading a page ahead."""

    endless = False

    def __init__(self, components: Components, ledger: Ledger) -> None:
        runtimes = components.runtimes
        self._queues = [_VariantQueue(runtime) for runtime in runtimes]
        self._by_number = {queue.runtime.no: queue for queue in self._queues}
        self._ledger = ledger
        self._stage = components.telemetry.stage("scheduler")
        self._stops_early = components.executor is not None  # a regrade grades all that was played
        kinds = {
            runtime: (runtime.endpoint, getattr(runtime.job.policy, "model", None), runtime.grading)
            for runtime in runtimes
        }
        numbers = {kind: number for number, kind in enumerate(kinds.values())}
        self._kinds = {runtime: numbers[kind] for runtime, kind in kinds.items()}
        alike = defaultdict(list)
        for queue in self._queues:
            alike[self._kinds[queue.runtime]].append(queue)
        self._pacers = [Pacer(own, lambda queue: components.held_up(queue.runtime)) for own in alike.values()]
        self._least_share = max(1, components.job.concurrency // (2 * len(numbers)))
        self._by_endpoint = {runtime.endpoint: 0 for runtime in runtimes}
        self._by_kind = dict.fromkeys(self._kinds.values(), 0)

    @property
    def exhausted(self) -> bool:
        return not any(queue.has_work or queue.cutting for queue in self._queues)

    async def run(self, changed: Callable[[], None]) -> None:
        async with Background() as background:
            for queue in self._queues:
                background.start(self._read_pages(queue, background, changed))
            await background.watch()

    def take(self) -> tuple[VariantRuntime, Assignment] | None:
        if len(self._queues) == 1:
            queue = self._queues[0] if self._queues[0].runtime.stopped is None else None
        else:
            offered = filter(None, (pacer.next() for pacer in self._pacers))
            queue, _ = min(offered, key=self._rank, default=(None, False))
        if queue is None or (assignment := queue.take()) is None:
            return None
        self._by_endpoint[queue.runtime.endpoint] += 1
        self._by_kind[self._kinds[queue.runtime]] += 1
        return queue.runtime, assignment

    def wanted(self, assignment: Assignment) -> bool:
        return True

    def left(self, runtime: VariantRuntime) -> None:
        self._by_endpoint[runtime.endpoint] -= 1
        self._by_kind[self._kinds[runtime]] -= 1

    def committed(self, rows: Sequence[Row]) -> None:
        for variant in {row.variant for row in rows}:
            self._by_number[variant].new_outcomes.set()

    def _rank(self, offer: tuple[_VariantQueue, bool]) -> tuple[bool, bool, int, float]:
        queue, held_up = offer
        has_its_share = self._by_kind[self._kinds[queue.runtime]] >= self._least_share
        return has_its_share, held_up, self._by_endpoint[queue.runtime.endpoint], queue.progress

    async def _read_pages(
        self, queue: _VariantQueue, background: Background, changed: Callable[[], None]
    ) -> None:
        ledger, target = self._ledger, queue.runtime.job.precision if self._stops_early else None
        watch = precision.PrecisionTarget(queue.runtime.no, target or 0)
        # A resumed run may be precise enough already, and must then start nothing.
        if target and not await self._cut_if_precise(queue, watch):
            background.start(self._watch_precision(queue, watch, changed))
        after = 0
        while page := await ledger.call(
            store.unfinished, ledger.db, queue.runtime.no, after, len(self._queues)
        ):
            after = page[-1].no
            queue.tasks.extend(task for task in page if task.no <= queue.last_planned)
            queue.low_water = len(page)
            changed()
            if len(queue.tasks) > queue.low_water:
                queue.needs_page.clear()
                await queue.needs_page.wait()
        queue.has_more_pages = False
        changed()

    async def _watch_precision(
        self, queue: _VariantQueue, watch: precision.PrecisionTarget, changed: Callable[[], None]
    ) -> None:
        while not await self._cut_if_precise(queue, watch):
            await queue.new_outcomes.wait()
            queue.new_outcomes.clear()
        changed()

    async def _cut_if_precise(self, queue: _VariantQueue, watch: precision.PrecisionTarget) -> bool:
        """End the plan at the last task that was begun, so that no group is left in part."""
        ledger, runtime = self._ledger, queue.runtime
        if (last_stored := await ledger.call(watch.reached, ledger.db)) is None:
            return False
        queue.last_planned, queue.cutting = max(last_stored, queue.last_begun), True
        queue.tasks = deque(task for task in queue.tasks if task.no <= queue.last_planned)
        queue.needs_page.set()
        spared = runtime.planned - await ledger.call(precision.cut, ledger.db, runtime.no, queue.last_planned)
        runtime.change_plan(-spared)
        self._stage.queued -= spared
        queue.cutting = False
        return True
