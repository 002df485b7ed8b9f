"""The figures of each variant. Only scored rollouts enter them, and each comes with its denominator."""

import functools
import itertools
import sqlite3
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any

import msgspec

from orchestrator.analysis.statistics import ClusteredMean, pass_at_k
from orchestrator.analysis.summary import Summary, summarise
from orchestrator.ledger.records import FINAL, decode_scores

_PAGE_ROWS = 20_000
_pass_at_k = functools.lru_cache(maxsize=4096)(pass_at_k)


class Mean(msgspec.Struct):
    mean: float
    count: int


class VariantReport(msgspec.Struct, kw_only=True):
    name: str
    planned: int
    scored: int
    failed: int
    cancelled: int
    pending: int
    tasks: int
    """Those with a scored rollout."""
    mean_reward: float | None
    ci95: tuple[float, float] | None
    pass_at_k: dict[str, float]
    pass_at_k_tasks: dict[str, int]
    """For each k, the tasks with at least k scored rollouts."""
    scores: dict[str, Mean]
    """By `grader`, and by `grader/metric`."""


class Report(msgspec.Struct):
    variants: list[VariantReport]
    pass_threshold: float
    summary: Summary


class _Tally:
    def __init__(self, samples: int, threshold: float) -> None:
        self._threshold = threshold
        usual = {*range(1, 9), 10, 100, *(2**power for power in range(11)), samples}
        self._ks = sorted(k for k in usual if k <= samples)
        self._statuses: Counter[str] = Counter()
        self._reward = ClusteredMean()
        self._passes: defaultdict[int, list[float]] = defaultdict(lambda: [0.0, 0])
        self._scores: defaultdict[str, list[float]] = defaultdict(lambda: [0.0, 0])

    def add_task(self, rows: Iterator[tuple[Any, ...]]) -> None:
        rewards = []
        for _, status, reward, scores in rows:
            self._statuses[status] += 1
            if reward is not None:
                rewards.append(reward)
                for grader, score in decode_scores(scores).items():
                    _add(self._scores[grader], score.value)
                    for metric, value in score.metrics.items():
                        _add(self._scores[f"{grader}/{metric}"], value)
        if rewards:
            self._reward.add(sum(rewards), len(rewards))
            # Weights that add up to 1 may fall short of it by a rounding error.
            passed = sum(reward >= self._threshold - 1e-9 for reward in rewards)
            for k in self._ks:
                if k <= len(rewards):
                    _add(self._passes[k], _pass_at_k(len(rewards), passed, k))

    def report(self, name: str, planned: int) -> VariantReport:
        return VariantReport(
            name=name,
            planned=planned,
            scored=self._statuses["scored"],
            failed=self._statuses["failed"],
            cancelled=self._statuses["cancelled"],
            pending=planned - self._statuses.total(),
            tasks=self._reward.tasks,
            mean_reward=self._reward.mean,
            ci95=self._reward.interval,
            pass_at_k={str(k): total / count for k, (total, count) in self._passes.items()},
            pass_at_k_tasks={str(k): int(count) for k, (_, count) in self._passes.items()},
            scores={key: Mean(total / count, int(count)) for key, (total, count) in self._scores.items()},
        )


def _add(sums: list[float], value: float) -> None:
    sums[0] += value
    sums[1] += 1


def build_report(db: sqlite3.Connection) -> Report:
    (tasks,) = db.execute("SELECT coalesce(max(no), 0) FROM tasks").fetchone()
    variants, threshold = [], 1.0
    listed = db.execute("SELECT no, name, samples, planned, pass_threshold FROM variants ORDER BY no")
    for no, name, samples, planned, threshold in listed.fetchall():
        tally, step = _Tally(samples, threshold), max(1, _PAGE_ROWS // samples)
        for first in range(1, tasks + 1, step):
            rows = db.execute(
                f"""SELECT task, status, reward, scores FROM rollouts
                    WHERE task >= ? AND task < ? AND variant = ? AND status IN {FINAL} ORDER BY task""",
                (first, first + step, no),
            ).fetchall()
            for _, group in itertools.groupby(rows, key=lambda row: row[0]):
                tally.add_task(group)
        variants.append(tally.report(name, planned))
    return Report(variants, threshold, summarise(db))
