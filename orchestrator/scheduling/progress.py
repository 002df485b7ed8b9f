"""Counts committed outcomes, and says when a variant has failed too much or the run has spent its budget."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence

from orchestrator.analysis.summary import Summary
from orchestrator.calls.limits import FailureBudget
from orchestrator.calls.usage import Prices, Usage
from orchestrator.episodes.runtime import VariantRuntime
from orchestrator.errors import StopRun
from orchestrator.ledger.records import Record, Row
from orchestrator.ledger.totals import NO_ANSWER_JSON
from orchestrator.policies.base import NO_ROOM
from orchestrator.telemetry.stats import Telemetry


class RunProgress:
    """A run's outcomes and spending, earlier invocations included. It keeps the displayed figures current."""

    def __init__(
        self, runtimes: Sequence[VariantRuntime], telemetry: Telemetry, so_far: Summary, *, endless: bool
    ) -> None:
        self._telemetry = telemetry
        self._endless = endless
        self._runtimes = {runtime.no: runtime for runtime in runtimes}
        self._failure_budgets: dict[int, FailureBudget] = {}
        earlier = {variant.name: variant for variant in so_far.variants}
        for runtime in runtimes:
            job, tally, old = runtime.job, runtime.tally, earlier[runtime.name]
            runtime.planned, runtime.queued = old.planned, old.pending
            self._failure_budgets[runtime.no] = FailureBudget(
                job.max_failure_rate, math.inf if endless else old.planned, old.failed, job.rollouts_per_task
            )
            tally.planned, tally.reward_total = old.planned, (old.mean_reward or 0.0) * old.scored
            tally.outcomes = Counter(scored=old.scored, failed=old.failed, cancelled=old.cancelled)
        telemetry.stage("scheduler").queued = sum(runtime.queued for runtime in runtimes)
        self.finished = 0
        """In this invocation."""
        self.failures = telemetry.failures = Counter()
        for failure in so_far.failures:
            self.failures[failure.stage, failure.kind] += failure.count
        self._budget = runtimes[0].job.budget
        self._priced_alike: dict[str, tuple[Prices, list[Usage]]] = {}
        """A budget is checked too often to price each variant of a sweep."""
        for runtime in runtimes:
            _, usages = self._priced_alike.setdefault(repr(runtime.prices), (runtime.prices, []))
            usages.append(runtime.usage)
        tokens, cost = self._spent_here()
        known_cost = sum(variant.cost or 0 for variant in so_far.variants)
        self._earlier = (so_far.usage.total - tokens, known_cost - cost)
        self._unpriced = next((variant.name for variant in so_far.variants if variant.lacks_price), None)
        self._earlier_tokens = {
            runtime: Usage.sum_of([earlier[runtime.name].usage, runtime.usage.times(-1)])
            for runtime in runtimes
        }

    def record(self, rows: Sequence[Row]) -> None:
        self.finished += len(rows)
        self._telemetry.finished_here += len(rows)
        for row in rows:
            tally = self._runtimes[row.variant].tally
            tally.outcomes[row.status] += 1
            if row.reward is not None:
                tally.reward_total += row.reward
                tally.rewards.observe(row.reward)
                tally.stop_reasons[row.stop_reason or ""] += 1
                tally.unanswered += NO_ANSWER_JSON in (row.scores or "")
            elif row.stage is not None and row.kind is not None:
                self.failures[row.stage, row.kind] += 1
            self._failure_budgets[row.variant].record(failed=row.status == "failed" or row.kind == NO_ROOM)

    def over_failure_rate(self) -> Iterator[tuple[VariantRuntime, StopRun]]:
        for no, runtime in self._runtimes.items():
            # With nothing left to start there is nothing to save, and feedback should still be delivered.
            going_on = (self._endless or runtime.queued) and runtime.stopped is None
            if going_on and (spent := self._failure_budgets[no].spent()):
                advice = "Fix the cause and run again with --retry-failed, or raise max_failure_rate."
                yield runtime, StopRun(f"{spent}. {advice}", kind="failure_budget")

    def over_budget(self) -> StopRun | None:
        budget = self._budget
        tokens, cost = (now + before for now, before in zip(self._spent_here(), self._earlier, strict=True))
        if budget.cost is not None and self._unpriced is not None:  # a variant that has left the job
            problem = f"budget.cost cannot be kept, since the earlier variant {self._unpriced} had no price"
            advice = "Put it back with a price for its policy and its judges, or use budget.tokens."
            return StopRun(f"{problem}. {advice}", kind="budget")
        if budget.tokens is not None and tokens >= budget.tokens:
            key, used = "tokens", f"{tokens:,.0f} of {budget.tokens:,} tokens"
        elif budget.cost is not None and cost >= budget.cost:
            key, used = "cost", f"{cost:,.4f} of {budget.cost:,g}"
        else:
            return None
        return StopRun(f"the budget is spent: {used}. Raise budget.{key} to go on.", kind="budget")

    def tokens_beyond_rows(self, records: Sequence[Record]) -> dict[str, Usage]:
        """`tokens_used` of these records' variants, where it has counts that their rows do not add up to."""
        runtimes = (self._runtimes[no] for no in {row.variant for row, _ in records})
        return self.tokens_used([runtime for runtime in runtimes if runtime.usage.has_details])

    def tokens_used(self, runtimes: Sequence[VariantRuntime] | None = None) -> dict[str, Usage]:
        """By variant, over the whole run. A count that a broken server made up must not be kept for good."""
        return {
            runtime.name: Usage.sum_of([self._earlier_tokens[runtime], runtime.usage])
            for runtime in (self._earlier_tokens if runtimes is None else runtimes)
            if not runtime.usage.is_absurd
        }

    def _spent_here(self) -> tuple[float, float]:
        tokens, cost = 0, 0.0
        for prices, usages in self._priced_alike.values():
            used = Usage.sum_of(usages)
            tokens, cost = tokens + used.total, cost + used.known_cost(prices)
        return tokens, cost
