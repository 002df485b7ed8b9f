"""Plays rollouts on this event loop."""

import asyncio
import time

from orchestrator.ledger import bodies
from orchestrator.ledger.records import PLAYED, Assignment, Record, Row, decode_task
from orchestrator.scheduling.deadlines import Spent
from orchestrator.scheduling.lanes import Lane
from orchestrator.scheduling.outcomes import Result, failed, graded
from orchestrator.scheduling.weights import Weights
from orchestrator.secrets import Secrets
from orchestrator.types import Failure


class LocalExecutor:
    def __init__(self, weights: Weights, secrets: Secrets) -> None:
        self._weights = weights
        self._secrets = secrets

    def forget_faults(self) -> None:
        pass  # the breakers and pools are the components' own

    async def play(self, lane: Lane, assignment: Assignment) -> Record:
        assert lane.player is not None
        task, version, began = decode_task(assignment.task_json), self._weights.version, time.monotonic()
        spent: Spent = {}
        for _ in range(lane.job.member_tries):
            trajectory, error = await lane.player.play(task, spent, assignment.key)
            if error is None:
                break
        ended = time.monotonic()
        await asyncio.sleep(0)  # so that rollouts are graded side by side, with that code in the CPU's caches
        try:
            body = bodies.encode_trajectory(trajectory, self._secrets)
        except ValueError as problem:
            body, error = None, Failure("ledger", "unstorable", str(problem))
            trajectory.stop_reason = None
        if error is not None:
            result, grading_s = failed(error), 0.0
        elif lane.grading.staged:
            result, grading_s = Result(PLAYED), 0.0
        else:
            result, grading_s = await graded(lane, trajectory, self._secrets)
        prompt_tokens = completion_tokens = 0
        for turn in trajectory.turns:
            prompt_tokens += turn.prompt_tokens
            completion_tokens += turn.completion_tokens
        versions = [turn.policy_version for turn in trajectory.turns if turn.policy_version is not None]
        row = Row(
            assignment.key.task,
            assignment.key.variant,
            assignment.key.sample,
            assignment.attempt,
            assignment.quiet,
            *result,
            trajectory.stop_reason and trajectory.stop_reason.value,
            len(trajectory.turns),
            prompt_tokens,
            completion_tokens,
            min(versions) if versions else version,
            ended - began,
            spent.get("policy", 0.0),
            spent.get("environment", 0.0),
            grading_s,
            time.time(),
        )
        return Record(row, body)
