"""Where a run stands, counted from its ledger."""

import itertools
import sqlite3
from collections import Counter
from collections.abc import Sequence
from typing import Any

from msgspec import Struct

from orchestrator.ledger import files, outbox
from orchestrator.ledger.outbox import SinkCounts
from orchestrator.ledger.records import PENDING


class FailureCount(Struct):
    stage: str
    kind: str
    count: int
    example: str


class EarlierRound(Struct):
    scored: int
    mean_reward: float | None


class VariantSummary(Struct, kw_only=True):
    name: str
    planned: int
    scored: int = 0
    failed: int = 0
    cancelled: int = 0
    mean_reward: float | None = None
    prompt_tokens: int = 0
    completion_tokens: int = 0
    cost: float | None = None
    """None without a price."""
    ended: str | None = None
    """Why its plan was cut short: "precision", or "removed" from the config."""

    @property
    def pending(self) -> int:
        return self.planned - self.scored - self.failed - self.cancelled


class Summary(Struct, kw_only=True):
    """The whole run, earlier invocations included."""

    planned: int
    scored: int
    failed: int
    cancelled: int
    pending: int
    ungraded: int
    """Of the pending rollouts, those whose trajectory is stored and awaits its graders."""
    mean_reward: float | None
    """Over the scored rollouts."""
    failures: list[FailureCount]
    stop_reasons: dict[str, int]
    """Of the scored rollouts."""
    prompt_tokens: int
    completion_tokens: int
    cost: float | None
    """Of the variants that have a price."""
    variants: list[VariantSummary]
    feedback: dict[str, SinkCounts]
    earlier: list[EarlierRound]
    """The scores that each regrade replaced, oldest first."""
    max_failure_rate: float
    warnings: list[str]

    @property
    def too_many_failed(self) -> bool:
        """In any variant that the job still has."""
        live = (variant for variant in self.variants if variant.failed and variant.ended != "removed")
        return any(variant.failed / variant.planned > self.max_failure_rate for variant in live)

    @property
    def delivered(self) -> bool:
        return not any(sink.pending or sink.dead for sink in self.feedback.values())

    @property
    def ok(self) -> bool:
        """Finished, with failures within `max_failure_rate` and all feedback delivered."""
        return self.delivered and not (self.pending or self.too_many_failed)


def summarise(db: sqlite3.Connection) -> Summary:
    db.execute("BEGIN")  # one snapshot, so that the counts add up while a run is live
    try:
        return _summarise(db)
    finally:
        db.execute("ROLLBACK")


def _summarise(db: sqlite3.Connection) -> Summary:
    rows = db.execute(
        "SELECT no, name, planned, ended, prompt_price, completion_price FROM variants"
    ).fetchall()
    variants = {
        no: VariantSummary(name=name, planned=size, ended=ended) for no, name, size, ended, *_ in rows
    }
    stop_reasons: Counter[str] = Counter()
    failures: dict[tuple[str, str], FailureCount] = {}
    totals = dict.fromkeys(variants, 0.0)
    extremes: set[float] = set()
    ungraded = 0
    for no, status, stage, kind, stop_reason, count, message, reward, low, high, *tokens in db.execute(
        f"""SELECT variant, status, stage, kind, stop_reason, count(*), min(message), total(reward),
                   min(reward), max(reward), total(prompt_tokens), total(completion_tokens)
            FROM rollouts WHERE status != '{PENDING}' GROUP BY 1, 2, 3, 4, 5"""
    ).fetchall():
        variant = variants[no]
        variant.prompt_tokens += int(tokens[0])
        variant.completion_tokens += int(tokens[1])
        if status == "scored":
            variant.scored += count
            totals[no] += reward
            stop_reasons[stop_reason] += count
            extremes |= {low, high}
        elif status == "failed":
            variant.failed += count
            failures.setdefault((stage, kind), FailureCount(stage, kind, 0, message)).count += count
        elif status == "cancelled":
            variant.cancelled += count
        elif variant.ended != "removed":
            ungraded += count
    for no, prompt, completion in db.execute(
        "SELECT no, gone_prompt_tokens, gone_completion_tokens FROM variants"
    ).fetchall():
        variants[no].prompt_tokens += prompt
        variants[no].completion_tokens += completion
    for no, *_, prompt_price, completion_price in rows:
        variant = variants[no]
        variant.mean_reward = totals[no] / variant.scored if variant.scored else None
        if prompt_price is not None:
            spent = variant.prompt_tokens * prompt_price + variant.completion_tokens * completion_price
            variant.cost = spent / 1e6

    def total(field: str) -> int:
        return sum(getattr(variant, field) for variant in variants.values())

    scored, costs = total("scored"), [v.cost for v in variants.values() if v.cost is not None]
    return Summary(
        planned=total("planned"),
        scored=scored,
        failed=total("failed"),
        cancelled=total("cancelled"),
        pending=total("pending"),
        ungraded=ungraded,
        mean_reward=sum(totals.values()) / scored if scored else None,
        failures=sorted(failures.values(), key=lambda failure: -failure.count),
        stop_reasons=dict(stop_reasons.most_common()),
        prompt_tokens=total("prompt_tokens"),
        completion_tokens=total("completion_tokens"),
        cost=sum(costs) if costs else None,
        variants=list(variants.values()),
        feedback=outbox.counts(db),
        earlier=[
            EarlierRound(*row)
            for row in db.execute("SELECT count(reward), avg(reward) FROM earlier GROUP BY round")
        ],
        max_failure_rate=files.get_meta(db, "max_failure_rate"),
        warnings=_warnings(db, scored, extremes, stop_reasons),
    )


def summarise_shards(dbs: list[sqlite3.Connection], extremes: set[float]) -> Summary:
    """Several ledgers as one run. `extremes` holds its least and its greatest reward."""
    shards = [summarise(db) for db in dbs]
    if len(shards) == 1:
        return shards[0]
    named: dict[str, list[VariantSummary]] = {}
    failures: dict[tuple[str, str], FailureCount] = {}
    feedback: dict[str, list[SinkCounts]] = {}
    stops: Counter[str] = Counter()
    for shard in shards:
        stops.update(shard.stop_reasons)
        for variant in shard.variants:
            named.setdefault(variant.name, []).append(variant)
        for failure in shard.failures:
            if (first := failures.setdefault((failure.stage, failure.kind), failure)) is not failure:
                first.count += failure.count
        for name, counts in shard.feedback.items():
            feedback.setdefault(name, []).append(counts)
    rounds = itertools.zip_longest(*(shard.earlier for shard in shards), fillvalue=EarlierRound(0, None))
    shared = ("planned", "scored", "failed", "cancelled", "prompt_tokens", "completion_tokens", "cost")
    return Summary(
        **_added(shards, *shared, "pending", "ungraded"),
        mean_reward=_pooled(shards),
        failures=sorted(failures.values(), key=lambda failure: -failure.count),
        stop_reasons=dict(stops.most_common()),
        variants=[
            VariantSummary(name=name, ended=own[0].ended, mean_reward=_pooled(own), **_added(own, *shared))
            for name, own in named.items()
        ],
        feedback={
            name: SinkCounts(**_added(own, "delivered", "pending", "dead")) for name, own in feedback.items()
        },
        earlier=[EarlierRound(mean_reward=_pooled(own), **_added(own, "scored")) for own in rounds],
        max_failure_rate=shards[0].max_failure_rate,
        warnings=_warnings(dbs[0], sum(shard.scored for shard in shards), extremes, stops),
    )


def _added(parts: Sequence[object], *fields: str) -> dict[str, Any]:
    known = {field: [v for part in parts if (v := getattr(part, field)) is not None] for field in fields}
    return {field: sum(values) if values else None for field, values in known.items()}


def _pooled(parts: Sequence[Summary | VariantSummary | EarlierRound]) -> float | None:
    scored = sum(part.scored for part in parts)
    return sum((part.mean_reward or 0) * part.scored for part in parts) / scored if scored else None


def _warnings(db: sqlite3.Connection, scored: int, extremes: set[float], stops: Counter[str]) -> list[str]:
    warnings = []
    if files.get_meta(db, "simulated"):
        warnings.append("The policy is simulated: these figures say nothing about a real model.")
    if scored > 1 and len(extremes) == 1:
        warnings.append(
            f"All {scored:,} rewards are {min(extremes):g}, so they rank nothing. "
            "Check the graders against a trajectory with `rollout show`."
        )
    for reason, advice in (
        ("length", "raise max_tokens in policy.sampling"),
        ("context_overflow", "give the server a longer context, or lower max_tokens"),
    ):
        if stops[reason] > scored / 4:
            warnings.append(
                f"{stops[reason]:,} of {scored:,} scored rollouts stopped on {reason} and were graded "
                f"as they stood. If that is not meant, {advice}."
            )
    return warnings
