"""Where a run stands, counted from its ledger."""

import sqlite3
from collections import Counter

from msgspec import Struct

from orchestrator.ledger import files, outbox
from orchestrator.ledger.outbox import SinkCounts
from orchestrator.ledger.records import GRADED, PENDING, PLAYED


class FailureCount(Struct):
    stage: str
    kind: str
    count: int
    example: str


class EarlierRound(Struct):
    scored: int
    mean_reward: float | None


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
    feedback: dict[str, SinkCounts]
    earlier: list[EarlierRound]
    """The scores that each regrade replaced, oldest first."""
    max_failure_rate: float
    warnings: list[str]

    @property
    def too_many_failed(self) -> bool:
        return self.failed > 0 and self.failed / self.planned > self.max_failure_rate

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
    (planned,) = db.execute("SELECT (SELECT max(no) FROM tasks) * sum(samples) FROM variants").fetchone()
    statuses: Counter[str] = Counter()
    stop_reasons: Counter[str] = Counter()
    failures: dict[tuple[str, str], FailureCount] = {}
    reward_total, prompt_tokens, completion_tokens = 0.0, 0, 0
    extremes: set[float] = set()
    for status, stage, kind, stop_reason, count, message, reward, low, high, prompt, completion in db.execute(
        f"""SELECT status, stage, kind, stop_reason, count(*), min(message), total(reward), min(reward),
                   max(reward), total(prompt_tokens), total(completion_tokens)
            FROM rollouts WHERE status != '{PENDING}' GROUP BY 1, 2, 3, 4"""
    ).fetchall():
        statuses[status] += count
        prompt_tokens += int(prompt)
        completion_tokens += int(completion)
        if status == "scored":
            reward_total += reward
            stop_reasons[stop_reason] += count
            extremes |= {low, high}
        elif status == "failed":
            failures.setdefault((stage, kind), FailureCount(stage, kind, 0, message)).count += count
    ungraded = statuses.pop(PLAYED, 0) + statuses.pop(GRADED, 0)
    scored = statuses["scored"]
    return Summary(
        planned=planned,
        scored=scored,
        failed=statuses["failed"],
        cancelled=statuses["cancelled"],
        pending=planned - statuses.total(),
        ungraded=ungraded,
        mean_reward=reward_total / scored if scored else None,
        failures=sorted(failures.values(), key=lambda failure: -failure.count),
        stop_reasons=dict(stop_reasons.most_common()),
        prompt_tokens=prompt_tokens,
        completion_tokens=completion_tokens,
        feedback=outbox.counts(db),
        earlier=[
            EarlierRound(*row)
            for row in db.execute("SELECT count(reward), avg(reward) FROM earlier GROUP BY round")
        ],
        max_failure_rate=files.get_meta(db, "max_failure_rate"),
        warnings=_warnings(db, scored, extremes, stop_reasons),
    )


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
