"""The engine's counters. Plain numbers, written only by the event loop, and read by every display.

Prometheus reads them when it scrapes, so the hot path pays for an addition and no lock.
"""

import asyncio
import bisect
import contextlib
import logging
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from orchestrator.errors import Fault
from orchestrator.telemetry import activity
from orchestrator.telemetry.logs import make_logger
from orchestrator.training_types import Replica
from orchestrator.util.secrets import Secrets

_UNDER_A_SECOND = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5)
SECONDS = (*_UNDER_A_SECOND, 1, 2.5, 5, 10, 30, 60, 120, 300, 600, 1800)
REWARDS = (-10, -1, -0.5, -0.001, 0, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.999, 1, 2, 10, 100)
VERSIONS = (0, 1, 2, 3, 4, 6, 8, 12, 16, 32, 64)
MAX_KINDS = 40  # plug-ins choose kinds, and each one is a time series
MAX_MESSAGE_CHARS = 2000
_REPEAT_LOG_S = 10.0
_LAG_TICK_S = 0.1


class Histogram:
    def __init__(self, bounds: Sequence[float]) -> None:
        self.bounds = [float(bound) for bound in bounds]
        self.counts = [0] * (len(bounds) + 1)
        self.total = 0.0

    def observe(self, value: float) -> None:
        self.counts[bisect.bisect_left(self.bounds, value)] += 1
        self.total += value


class Stage:
    """One stage of the pipeline, or one named grader or sink within its stage."""

    def __init__(self, telemetry: "Telemetry", stage: str, name: str) -> None:
        self._telemetry = telemetry
        self.stage = stage
        self.name = name
        self.log = telemetry.log.bind(stage=self.title)
        self.completed = 0
        self.in_flight = 0
        self.queued = 0
        self.latency = Histogram(SECONDS)
        self.errors: Counter[str] = Counter()
        self.retries: Counter[str] = Counter()
        self.retrying = 0
        self.last_retry = ""
        self.last_retry_at = 0.0
        self.down = False
        self.capacity: int | None = None
        self.waiting: Counter[str] = Counter()
        """Callers that wait right now, by the limit that holds them."""
        self._waiting_since: dict[str, float] = {}
        self._throttled: dict[str, float] = {}
        self._logged_at: dict[tuple[str, str], float] = {}

    @property
    def title(self) -> str:
        return f"{self.stage} {self.name}" if self.name else self.stage

    def done(self, seconds: float) -> None:
        self.completed += 1
        self.latency.observe(seconds)

    def error(self, fault: Fault) -> None:
        self.errors[self.label(fault.kind)] += 1

    def retry(self, fault: Fault) -> None:
        self.retries[self.label(fault.kind)] += 1
        self.last_retry, self.last_retry_at = self._telemetry.message(fault), time.monotonic()
        self.note("retrying", fault, logging.INFO)

    def note(self, event: str, fault: Fault, level: int = logging.WARNING) -> None:
        """Log a fault. Repeats of a kind drop to debug level for a while, so an outage is no flood."""
        key, now = (event, self.label(fault.kind)), time.monotonic()
        if now - self._logged_at.get(key, -_REPEAT_LOG_S) < _REPEAT_LOG_S:
            level = logging.DEBUG
        else:
            self._logged_at[key] = now
        if self.log.isEnabledFor(level):
            trace = fault.__cause__ if self.log.isEnabledFor(logging.DEBUG) else None
            self.log.log(level, event, kind=key[1], error=self._telemetry.message(fault), exc_info=trace)

    @contextlib.contextmanager
    def held_by(self, limit: str, explain: activity.Explain | None = None) -> Iterator[None]:
        """Count the caller as queued behind `limit`."""
        self.count_waiting(limit, 1)
        try:
            with activity.waiting(self, limit, explain):
                yield
        finally:
            self.count_waiting(limit, -1)

    def count_waiting(self, limit: str, change: int) -> None:
        self.queued += change
        self.waiting[limit] += change
        if self.waiting[limit]:
            self._waiting_since.setdefault(limit, time.monotonic())
        elif (since := self._waiting_since.pop(limit, None)) is not None:
            self._throttled[limit] = self._throttled.get(limit, 0.0) + time.monotonic() - since

    def throttled(self) -> dict[str, float]:
        """For each limit, the seconds during which it held up at least one caller."""
        now, seconds = time.monotonic(), dict(self._throttled)
        for limit, since in self._waiting_since.items():
            seconds[limit] = seconds.get(limit, 0.0) + now - since
        return seconds

    def label(self, kind: str) -> str:
        return kind if kind in self.errors or len(self.errors) < MAX_KINDS else "other"


@dataclass
class Backlog:
    """What one sink is owed, in calls."""

    delivered: int
    pending: int
    dead: int
    oldest: float | None = None

    @property
    def oldest_age(self) -> float:
        return max(0.0, time.time() - self.oldest) if self.pending and self.oldest else 0.0


@dataclass
class Sessions:
    open: int = 0
    idle: int = 0


@dataclass
class Workers:
    """Of the process or Ray executor."""

    wanted: int = 0
    alive: int = 0
    lost: int = 0
    recent_lag: float = 0.0
    """Of their event loops, on average."""


class _Spending(Protocol):
    @property
    def usage(self) -> Any: ...

    @property
    def cost(self) -> float | None: ...


class Tally:
    """One variant's results, as they are displayed."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.planned = 0
        self.outcomes: Counter[str] = Counter()
        """Of the whole run, earlier invocations included; so is `reward_total`."""
        self.reward_total = 0.0
        self.evaluated, self.evaluation_total = 0, 0.0
        """The part of the scored rollouts, and of `reward_total`, that is from evaluations."""
        self.rewards = Histogram(REWARDS)
        self.stop_reasons: Counter[str] = Counter()
        self.unanswered = 0
        """Of the rollouts in `stop_reasons`, those in which a grader found no answer."""
        self.spending: _Spending | None = None
        self.stopped: str | None = None
        """Why it goes no further in this invocation."""

    @property
    def mean_reward(self) -> float | None:
        """Evaluations count only if nothing else was scored, so that no mean mixes them with training."""
        scored, total = self.outcomes["scored"], self.reward_total
        if scored > self.evaluated:
            return (total - self.evaluation_total) / (scored - self.evaluated)
        return total / scored if scored else None


class Training:
    def __init__(self) -> None:
        self.version: int | None = None
        self.paused = False
        self._paused_s = self._changed_at = 0.0
        self.wait = Histogram(SECONDS)
        """Of `collect`, for each batch."""
        self.staleness = Histogram(VERSIONS)
        """Of each scored rollout in a batch."""
        self.dropped: Counter[str] = Counter()
        self.groups = 0
        self.uniform_groups = 0
        self.groups_ready = 0
        self.groups_open = 0
        self.mean_reward: float | None = None
        """Of the latest batch."""
        self.replicas: list[Replica] = []

    @property
    def paused_s(self) -> float:
        """In all pauses, the present one included."""
        return self._paused_s + (time.monotonic() - self._changed_at if self.paused else 0.0)

    def set_paused(self, paused: bool) -> None:
        self._paused_s, self._changed_at, self.paused = self.paused_s, time.monotonic(), paused


class Telemetry:
    """All that one engine counts."""

    def __init__(self, secrets: Secrets) -> None:
        self.secrets = secrets
        self.log = make_logger(secrets)
        self.stages: dict[tuple[str, str], Stage] = {}
        self.backlogs: dict[str, Backlog] = {}
        self.variants: dict[str, Tally] = {}
        self.pools: dict[str, Sessions] = {}
        self.training = Training()
        self.workers = Workers()
        self.failures: Counter[tuple[str, str]] = Counter()
        """Of the whole run, by stage and kind."""
        self.finished_here = 0
        self.oldest_age: Callable[[], float] = float
        """Of the rollouts in flight, in seconds."""
        self.token_records: Counter[str] = Counter()
        """Turns whose tokens did not simply extend the record, by what was done."""
        self.loop_lag = Histogram(SECONDS)
        self.recent_lag = 0.0

    @property
    def planned(self) -> int:
        return sum(tally.planned for tally in self.variants.values())

    @property
    def outcomes(self) -> Counter[str]:
        return sum((tally.outcomes for tally in self.variants.values()), Counter())

    def tally(self, variant: str) -> Tally:
        return self.variants.setdefault(variant, Tally(variant))

    def sessions(self, pool: str = "") -> Sessions:
        return self.pools.setdefault(pool, Sessions())

    def stage(self, stage: str, name: str = "") -> Stage:
        if (stage, name) not in self.stages:
            self.stages[stage, name] = Stage(self, stage, name)
        return self.stages[stage, name]

    def message(self, error: BaseException) -> str:
        """An error's text, fit to be stored and shown."""
        text = self.secrets.mask(str(error))[:MAX_MESSAGE_CHARS]
        return text.encode(errors="replace").decode()

    async def watch_loop(self) -> None:
        while True:
            before = time.monotonic()
            await asyncio.sleep(_LAG_TICK_S)
            lag = max(0.0, time.monotonic() - before - _LAG_TICK_S)
            self.loop_lag.observe(lag)
            self.recent_lag += (lag - self.recent_lag) / 4
