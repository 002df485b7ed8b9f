"""Moves a worker's counters into the coordinator's.

Counters travel as what was added since the last snapshot, so they never go back when a worker dies.
Gauges travel as they stand, and a worker's share of them leaves with it.
"""

import time
from collections import Counter

from msgspec import Struct

from orchestrator.telemetry.stats import SECONDS, Histogram, Stage, Telemetry

_Key = tuple[str, str]


class Added(Struct):
    latencies: list[int]
    seconds: float
    errors: dict[str, int]
    retries: dict[str, int]
    last_retry: str


class Standing(Struct):
    in_flight: int = 0
    retrying: int = 0
    down: bool = False
    waiting: dict[str, int] = {}


class Snapshot(Struct):
    added: dict[_Key, Added] = {}
    token_records: dict[str, int] = {}
    standing: dict[_Key, Standing] = {}
    sessions: dict[str, tuple[int, int]] = {}
    lag: float = 0.0


def take(telemetry: Telemetry) -> Snapshot:
    """Starts the worker's counters again from zero."""
    snapshot = Snapshot(token_records=dict(telemetry.token_records), lag=telemetry.recent_lag)
    telemetry.token_records.clear()
    for key, stage in telemetry.stages.items():
        if stage.completed or stage.errors or stage.retries:
            errors, retries = _plain(stage.errors), _plain(stage.retries)
            latency = stage.latency
            snapshot.added[key] = Added(latency.counts, latency.total, errors, retries, stage.last_retry)
            stage.completed, stage.latency = 0, Histogram(SECONDS)
            stage.errors.clear()
            stage.retries.clear()
        if stage.in_flight or stage.retrying or stage.down or stage.queued:
            snapshot.standing[key] = Standing(
                stage.in_flight, stage.retrying, stage.down, dict(stage.waiting)
            )
    snapshot.sessions = {name: (pool.open, pool.idle) for name, pool in telemetry.pools.items()}
    return snapshot


def _plain(kinds: Counter[str]) -> dict[str, int]:
    return {str(kind): count for kind, count in kinds.items()}


class Merger:
    def __init__(self, telemetry: Telemetry) -> None:
        self._telemetry = telemetry
        self._latest: dict[object, Snapshot] = {}
        self._down: Counter[_Key] = Counter()

    @property
    def lag(self) -> float:
        return sum(snapshot.lag for snapshot in self._latest.values()) / max(1, len(self._latest))

    def merge(self, worker: object, new: Snapshot) -> None:
        telemetry, old = self._telemetry, self._latest.get(worker) or Snapshot()
        self._latest[worker] = new
        telemetry.token_records.update(new.token_records)
        for key, added in new.added.items():
            _add(telemetry.stage(*key), added)
        for key in old.standing.keys() | new.standing.keys():
            self._move(key, old.standing.get(key) or Standing(), new.standing.get(key) or Standing())
        for name in old.sessions.keys() | new.sessions.keys():
            before, now, pool = (
                old.sessions.get(name, (0, 0)),
                new.sessions.get(name, (0, 0)),
                telemetry.sessions(name),
            )
            pool.open += now[0] - before[0]
            pool.idle += now[1] - before[1]

    def forget(self, worker: object) -> None:
        self.merge(worker, Snapshot())
        del self._latest[worker]

    def _move(self, key: _Key, old: Standing, new: Standing) -> None:
        stage = self._telemetry.stage(*key)
        stage.in_flight += new.in_flight - old.in_flight
        stage.retrying += new.retrying - old.retrying
        if new.down != old.down:
            self._down[key] += new.down - old.down
            stage.down = self._down[key] > 0
        for limit in old.waiting.keys() | new.waiting.keys():
            if change := new.waiting.get(limit, 0) - old.waiting.get(limit, 0):
                stage.count_waiting(limit, change)


def _add(stage: Stage, added: Added) -> None:
    stage.completed += sum(added.latencies)
    stage.latency.counts = [a + b for a, b in zip(stage.latency.counts, added.latencies, strict=True)]
    stage.latency.total += added.seconds
    for kind, count in added.errors.items():
        stage.errors[stage.label(kind)] += count
    for kind, count in added.retries.items():
        stage.retries[stage.label(kind)] += count
    if added.retries:
        stage.last_retry, stage.last_retry_at = added.last_retry, time.monotonic()
