"""Turns failures and graders' verdicts into the columns of a rollout's row."""

import time
from typing import NamedTuple

from orchestrator.calls.usage import Usage
from orchestrator.episodes.runtime import VariantRuntime
from orchestrator.grading.stage import Verdict
from orchestrator.ledger.records import GRADED, Row, decode_scores
from orchestrator.types import Failure, Trajectory
from orchestrator.util import codec
from orchestrator.util.secrets import Secrets


class Result(NamedTuple):
    """The columns of `Row` from `status` to `message`."""

    status: str
    reward: float | None = None
    turn_rewards: str | None = None
    scores: str | None = None
    stage: str | None = None
    kind: str | None = None
    message: str | None = None

    def onto(self, row: Row, grading_s: float = 0.0) -> Row:
        return row._replace(**self._asdict(), grading_s=row.grading_s + grading_s, finished=time.time())


CANCELLED = Result("cancelled")


def failed(error: Failure, scores: str | None = None) -> Result:
    return Result("failed", None, None, scores, error.stage, error.kind, error.message)


def of_verdict(verdict: Verdict, secrets: Secrets, *, waits: bool = False) -> Result:
    """If it `waits` for its group, a rollout that has not failed has scores and no reward yet."""
    scores = secrets.mask_json(codec.dumps(verdict.scores)).decode() if verdict.scores else None
    if verdict.error is not None:
        return failed(verdict.error, scores)
    if waits:
        return Result(GRADED, scores=scores)
    turns = codec.dumps(verdict.turn_rewards).decode() if verdict.turn_rewards else None
    return Result("scored", verdict.reward, turns, scores)


async def graded(
    runtime: VariantRuntime,
    trajectory: Trajectory,
    secrets: Secrets,
    kept: str | None = None,
    used: Usage | None = None,
) -> tuple[Result, float]:
    """With the seconds it took. `kept` are the stored scores that still hold. `used` gets judges' tokens."""
    began = time.monotonic()
    for _ in range(runtime.member_tries):
        verdict = await runtime.grading.grade(trajectory, decode_scores(kept) if kept else None, used)
        if verdict.error is None:
            break
    return of_verdict(verdict, secrets, waits=runtime.grouped), time.monotonic() - began
