"""Gathers one variant's figures. Only scored rollouts enter them, and each comes with its denominator.

It keeps a few packed numbers for each rollout and task, so that percentiles and pairings are exact.
"""

import contextlib
import itertools
import math
import operator
from array import array
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeVar

from orchestrator.analysis import statistics
from orchestrator.analysis.breakdown import Column, in_order
from orchestrator.analysis.failures import FailureCount, by_cause
from orchestrator.analysis.figures import Mean, Slice, VariantReport
from orchestrator.analysis.scores import decode_all
from orchestrator.analysis.spending import Spending
from orchestrator.analysis.statistics import Difference, Interval, Scale, Stratum
from orchestrator.analysis.summary import VariantSummary
from orchestrator.analysis.votes import VoteCounter
from orchestrator.ledger.exceptions import exception_of
from orchestrator.ledger.provenance import Provenance
from orchestrator.ledger.records import Key
from orchestrator.ledger.scan import Scored, TaskRow, Unscored
from orchestrator.ledger.totals import StoredVariant, Subtotal

T = TypeVar("T")
_USUAL_KS = {*range(1, 9), 10, 100, *(2**power for power in range(11))}
_PERCENTILES = {"p50": 0.5, "p90": 0.9, "p99": 0.99, "max": 1.0}
# Weights that add up to 1 may fall short of it by a rounding error.
ROUNDING = 1e-9


class Location(NamedTuple):
    """Where a rollout is stored."""

    part: int
    key: Key


class _Breakdown(NamedTuple):
    slices: list[Slice]
    macro_mean: float | None
    macro_ci95: Interval | None


class Tally:
    """Takes one variant's rollouts a page of tasks at a time, and gives its report and the data for plots."""

    def __init__(self, variant: StoredVariant, columns: Sequence[Column], *, on_demand: bool) -> None:
        self.variant = variant
        self.sequential = variant.precision is not None
        self.least, self.greatest = math.inf, -math.inf
        self.examples: dict[str, Location] = {}
        self.failure_examples: dict[tuple[str, str, str], Location] = {}
        self.rewards = array("d")
        self.finished: defaultdict[str, array[float]] = defaultdict(lambda: array("d"))
        self.versions: defaultdict[int, list[float]] = defaultdict(lambda: [0.0, 0])
        self._columns, self.on_demand = columns, on_demand
        # One item for each task with a scored rollout.
        self._ids, self._totals, self._counts = array("q"), array("d"), array("L")
        self._indexes = [array("H") for _ in columns]
        self._usable: int | None = None  # how many of them come before the first unfinished task
        self._failed_at = [Counter[int]() for _ in columns]
        self._values = [set[int]() for _ in columns]  # those that this variant's tasks have
        graders = variant.identity["graders"] if variant.samples > 1 or on_demand else {}
        self._votes = {name: VoteCounter(settings) for name, settings in graders.items()}
        self._groups: Counter[tuple[int, int]] = Counter()
        self._scores: defaultdict[str, list[float]] = defaultdict(lambda: [0.0, 0])
        self._failures: dict[tuple[str, str, str], FailureCount] = {}
        self._stops: Counter[str] = Counter()
        self._seconds = array("d")

    def add(
        self,
        part: int,
        tasks: list[TaskRow],
        indexes: list[dict[int, int]],
        scored: Scored | None,
        others: list[Unscored],
    ) -> None:
        """`indexes` maps, for each `--by` column, a task to the index of its value."""
        for values, of_task in zip(self._values, indexes, strict=True):
            values.update(of_task.values())
        for row in others:
            self.finished[row.status].append(row.finished)
            if row.status == "failed":
                self._add_failed(part, row, indexes)
        sizes = Counter(scored.task if scored else ())
        if self.sequential and not self.on_demand and self._usable is None:
            ended = sizes + Counter(row.task for row in others)
            if unfinished := next((no for no, *_ in tasks if ended[no] < self.variant.samples), None):
                self._usable = len(self._ids) + sum(no < unfinished for no in sizes)
        if scored:
            ends = list(itertools.accumulate(sizes.values()))
            self._add_scored(part, scored)
            self._add_scores(scored, ends)
            threshold = self.variant.pass_threshold - ROUNDING
            passes = [reward >= threshold for reward in scored.reward]
            self._groups.update(zip(sizes.values(), _sums(passes, ends), strict=True))
            self._add_tasks(tasks, indexes, sizes, _sums(scored.reward, ends))

    def _add_tasks(
        self, tasks: list[TaskRow], indexes: list[dict[int, int]], sizes: Counter[int], totals: list[float]
    ) -> None:
        played = [task for task in tasks if task[0] in sizes]
        if self.on_demand:  # these come by id, and not in the order of their rollouts
            total_of, groups, played = dict(zip(sizes, totals, strict=True)), played, []
            for task in groups:
                if not self._ids or self._ids[-1] != hash(task[1]):  # otherwise it was drawn again
                    played.append(task)
                    self._ids.append(hash(task[1]))
                    self._totals.append(0)
                    self._counts.append(0)
                self._totals[-1] += total_of[task[0]]
                self._counts[-1] += sizes[task[0]]
        else:
            self._ids.fromlist([hash(task[1]) for task in played])
            self._totals.fromlist(totals)
            self._counts.fromlist(list(sizes.values()))
        for kept, of_task in zip(self._indexes, indexes, strict=True):
            kept.fromlist([of_task[task[0]] for task in played])

    def _add_scored(self, part: int, rows: Scored) -> None:
        if (greatest := max(rows.reward)) > self.greatest:
            self.greatest = greatest
            self._note_example("highest", part, rows, greatest)
        if (least := min(rows.reward)) < self.least:
            self.least = least
            self._note_example("lowest", part, rows, least)
        self.rewards += array("d", rows.reward)
        self._seconds += array("d", rows.seconds)
        self.finished["scored"] += array("d", rows.finished)
        self._stops.update(rows.stop_reason)
        for version, reward in zip(rows.version, rows.reward, strict=False):
            if version is not None:
                self.versions[version][0] += reward
                self.versions[version][1] += 1

    def _note_example(self, name: str, part: int, rows: Scored, reward: float) -> None:
        if rows.sample:  # read only for plots
            at = rows.reward.index(reward)
            self.examples[name] = Location(part, Key(rows.task[at], rows.variant[at], rows.sample[at]))

    def _add_scores(self, rows: Scored, ends: list[int]) -> None:
        decoded = decode_all(rows.scores)
        for grader, scores in _by_key(decoded).items():
            _add(self._scores[grader], [score.value for score in scores])
            for metric, values in _by_key([score.metrics for score in scores if score.metrics]).items():
                _add(self._scores[f"{grader}/{metric}"], values)
        for grader, counter in list(self._votes.items()):
            if not counter.add([own.get(grader) for own in decoded], map(slice, [0, *ends], ends)):
                del self._votes[grader]

    def _add_failed(self, part: int, row: Unscored, indexes: list[dict[int, int]]) -> None:
        cause = row.stage, row.kind, exception_of(row.stage, row.kind, row.message)
        if cause not in self._failures:
            self._failures[cause] = FailureCount(row.stage, row.kind, 0, row.message)
            self.failure_examples[cause] = Location(part, Key(row.task, row.variant, row.sample))
        self._failures[cause].count += 1
        for counts, of_task in zip(self._failed_at, indexes, strict=True):
            counts[of_task[row.task]] += 1

    @property
    def scale(self) -> Scale:
        return statistics.scale_of(self.least, self.greatest)

    @property
    def stratum(self) -> Stratum:
        return Stratum(self._totals, self._counts)

    def task_means(self) -> "zip[tuple[int, float]]":
        """By the hash of the task's id. Under a precision target, only up to the first unfinished task."""
        return zip(self._ids[: self._usable], map(operator.truediv, self._totals, self._counts), strict=False)

    def report(self, spent: VariantSummary, sums: list[Subtotal], provenance: Provenance) -> VariantReport:
        """`sums` are of the scored rollouts. SQLite adds them up quicker than it hands them over."""
        variant, ended = self.variant, {status: len(times) for status, times in self.finished.items()}
        scored, seconds = len(self.rewards), self._seconds
        ended["scored"] = scored
        most = max((size for size, _ in self._groups), default=0)
        ks = sorted(k for k in _USUAL_KS | {variant.samples} if k <= most)
        enough = {k: [(*group, n) for group, n in self._groups.items() if group[0] >= k] for k in ks}
        tasks = {k: sum(n for _, _, n in groups) for k, groups in enough.items()}
        at_k, all_k = (
            {str(k): sum(n * chance(size, passed, k) for size, passed, n in enough[k]) / tasks[k] for k in ks}
            for chance in (statistics.pass_at_k, statistics.pass_all_k)
        )
        voter = next((name for name, votes in self._votes.items() if votes.has_answers and most > 1), None)
        by = {column.name: self._breakdown(index) for index, column in enumerate(self._columns)}
        stages = {stage: _total(sums, f"{stage}_s") for stage in ("policy", "environment", "grading")}
        summed = sum(row.rollouts for row in sums) or 1  # a live run may have scored more since
        played = sum(seconds) * (summed / (scored or 1))
        stages["waiting"] = max(0.0, played - stages["policy"] - stages["environment"])
        latency = {name: statistics.percentile(seconds, at) for name, at in _PERCENTILES.items() if scored}
        return VariantReport(
            name=variant.name,
            alias=variant.alias,
            stopped=spent.stopped,
            settings=variant.settings,
            provenance=provenance,
            ended=variant.ended,
            # A live run's plan may have grown since it was read.
            planned=max(variant.planned, sum(ended.values())),
            scored=scored,
            failed=ended.get("failed", 0),
            cancelled=ended.get("cancelled", 0),
            pending=max(0, variant.planned - sum(ended.values())),
            tasks=len(self._ids),
            mean_reward=sum(self._totals) / scored if scored else None,
            ci95=self._interval(self._totals, self._counts, self._usable),
            ci_method="sequential" if self.sequential else "clustered",
            pass_threshold=variant.pass_threshold,
            pass_at_k=at_k,
            pass_all_k=all_k,
            pass_at_k_tasks={str(k): count for k, count in tasks.items()},
            maj_at_k=self._votes[voter].maj_at_k(ks) if voter else {},
            maj_grader=voter,
            scores={key: Mean(total / count, int(count)) for key, (total, count) in self._scores.items()},
            by={name: own.slices for name, own in by.items()},
            macro_mean={name: own.macro_mean for name, own in by.items()},
            macro_ci95={name: own.macro_ci95 for name, own in by.items()},
            stop_reasons=dict(self._stops.most_common()),
            no_answer_share=spent.no_answer_share,
            cut_off_share=spent.cut_off_share,
            failures=by_cause(self._failures.values()),
            **{name: getattr(spent, name) for name in Spending.__struct_fields__},
            mean_turns=_total(sums, "turns") / summed if scored else None,
            latency_s=latency,
            stage_s={stage: total / summed for stage, total in stages.items() if scored},
        )

    def _interval(
        self, totals: Sequence[float], counts: Sequence[int], usable: int | None
    ) -> Interval | None:
        if not self.sequential:
            return statistics.mean_interval(totals, counts, self.scale)
        means = array("d", map(operator.truediv, totals[:usable], counts))
        if (interval := statistics.sequential_interval(means, self.scale)) is None:
            return None
        mean = sum(totals) / sum(counts)  # over rollouts, and over more tasks, so it could lie outside
        return min(interval[0], mean), max(interval[1], mean)

    def _breakdown(self, column: int) -> _Breakdown:
        failed, indexes = self._failed_at[column], self._indexes[column]
        members = {index: (array("d"), array("L")) for index in self._values[column]}
        for index, total, count in zip(indexes, self._totals, self._counts, strict=True):
            members[index][0].append(total)
            members[index][1].append(count)
        values, usable = self._columns[column].values, Counter(indexes[: self._usable])
        slices = [
            Slice(
                values[index],
                len(totals),
                sum(counts),
                failed[index],
                sum(totals) / sum(counts) if counts else None,
                self._interval(totals, counts, usable[index]),
            )
            for index, (totals, counts) in members.items()
        ]
        slices.sort(key=lambda entry: in_order(entry.value))
        means = [Difference(s.mean_reward, s.ci95, s.tasks) for s in slices if s.mean_reward is not None]
        if not means or len(means) < len(slices):
            return _Breakdown(slices, None, None)
        strata = [Stratum(*own) for own in members.values()]
        return _Breakdown(slices, *statistics.macro_mean(means, strata, self.scale, self.sequential))


def _add(sums: list[float], values: list[float]) -> None:
    sums[0] += sum(values)
    sums[1] += len(values)


def _total(sums: list[Subtotal], column: str) -> float:
    return float(sum(getattr(row, column) for row in sums))


def _sums(values: Sequence[float], ends: list[int]) -> list[Any]:
    """For each task, whose values lie before its end."""
    if len(values) == len(ends):
        return list(values)
    return [sum(values[start:end]) for start, end in itertools.pairwise([0, *ends])]


def _by_key(mappings: list[dict[str, T]]) -> dict[str, list[T]]:
    if mappings and set(map(len, mappings)) == {len(mappings[0])}:
        with contextlib.suppress(KeyError):  # as a rule, all have the same keys
            return {key: list(map(operator.itemgetter(key), mappings)) for key in mappings[0]}
    found: defaultdict[str, list[T]] = defaultdict(list)
    for mapping in mappings:
        for key in mapping:
            found[key].append(mapping[key])
    return found
