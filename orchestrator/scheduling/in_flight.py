"""Knows which rollouts are in flight, and works out the picture of them when it is asked."""

import contextlib
import itertools
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping

from orchestrator.episodes.runtime import VariantRuntime
from orchestrator.ledger.records import Assignment, Key
from orchestrator.scheduling.cancellation import Cancellations
from orchestrator.telemetry.activity import Activity, Wording
from orchestrator.telemetry.in_flight import MOST_SHOWN, AwaitedBatch, InFlight, WorkInFlight
from orchestrator.types import rollout_id

Awaited = Callable[[], Mapping[int, int]]
"""For each group that is waited for, by its task's number, how many of its rollouts have no outcome."""


class Started(Activity):
    id: str
    key: Key
    variant: str
    task: str
    began: float
    holders: int = 1


class InFlightTable:
    """A rollout is here for as long as a slot or the graders hold it. The oldest comes first."""

    def __init__(self, cancellations: Cancellations, wording: Wording) -> None:
        self.cancellations = cancellations
        self._wording = wording
        self._started: dict[Key, Started] = {}
        self._awaited: dict[object, tuple[str, float, Awaited]] = {}

    def enter(self, runtime: VariantRuntime, assignment: Assignment) -> Started:
        key, variant, task = assignment.key, runtime.name, assignment.task_id
        if (started := self._started.get(key)) is not None:
            started.holders += 1
        else:
            name = rollout_id(variant, task, key.sample)
            started = self._started[key] = Started(name, key, variant, task, time.monotonic())
        return started

    def leave(self, started: Started) -> None:
        started.holders -= 1
        if not started.holders:
            del self._started[started.key]

    @contextlib.contextmanager
    def awaiting(self, step: str, since: float, groups: Awaited) -> Iterator[None]:
        self._awaited[key := object()] = (step, since, groups)
        try:
            yield
        finally:
            del self._awaited[key]

    def oldest_age(self) -> float:
        return next((time.monotonic() - started.began for started in self._started.values()), 0.0)

    def picture(self) -> WorkInFlight:
        now, oldest = time.monotonic(), itertools.islice(self._started.values(), MOST_SHOWN)
        rollouts = [self._describe(started, now) for started in oldest]
        batches = list(self._batches(now)) if self._awaited else []
        return WorkInFlight(as_of=time.time(), count=len(self._started), rollouts=rollouts, batches=batches)

    def _batches(self, now: float) -> Iterator[AwaitedBatch]:
        by_task = defaultdict(list)
        for key, started in self._started.items():
            by_task[key.task].append(started)
        longest = sorted(self._awaited.values(), key=lambda awaited: awaited[1])[:MOST_SHOWN]
        for step, (since, groups) in {step: (since, groups) for step, since, groups in longest}.items():
            if rollouts_left := sum((left := groups()).values()):
                own = sorted((s for task in left for s in by_task.get(task, ())), key=lambda s: s.began)
                ids = [started.id for started in own[:MOST_SHOWN]]
                yield AwaitedBatch(step=step, waited_s=now - since, rollouts_left=rollouts_left, rollouts=ids)

    def _describe(self, started: Started, now: float) -> InFlight:
        doing = started.describe(self._wording)
        return InFlight(
            id=started.id,
            task=started.task,
            variant=started.variant,
            age_s=now - started.began,
            stage=doing.stage,
            turn=doing.turn,
            worker=doing.worker,
            replica=doing.replica,
            waits_for=doing.waits_for,
            waited_s=doing.waited_s,
            reason=doing.reason,
            until=None if doing.seconds_left is None else time.time() + doing.seconds_left,
            cancellable=self.cancellations.can_cancel(started.id),
        )
