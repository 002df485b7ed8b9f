"""Plays rollouts on this event loop."""

import asyncio
import time

from orchestrator.calls.deadlines import Spent
from orchestrator.calls.version_gate import PolicyVersionGate
from orchestrator.episodes.outcomes import Result, failed, graded
from orchestrator.episodes.runtime import VariantRuntime
from orchestrator.errors import plain_text
from orchestrator.ledger import bodies
from orchestrator.ledger.records import PLAYED, Assignment, Record, Row, decode_task
from orchestrator.ledger.token_events import events_of
from orchestrator.policies.base import NO_ROOM
from orchestrator.types import Failure, StopReason
from orchestrator.util.secrets import Secrets

# The ledger sums the counts of a whole run in 64 bits.
_TOO_MANY_TOKENS = 2**40


class LocalExecutor:
    """Turns an assignment into a ledger record. What cannot be stored fails that rollout alone."""

    def __init__(self, version_gate: PolicyVersionGate, secrets: Secrets) -> None:
        self._version_gate = version_gate
        self._secrets = secrets

    def held_up(self, runtime: VariantRuntime) -> bool:
        runner = runtime.episode_runner
        return runner is not None and (runner.policy.held_up or runner.pool.held_up)

    def forget_faults(self) -> None:
        pass  # the breakers and pools are the components' own

    async def play(self, runtime: VariantRuntime, assignment: Assignment) -> Record:
        assert runtime.episode_runner is not None
        task, version, began = decode_task(assignment.task_json), self._version_gate.version, time.monotonic()
        spent: Spent = {}
        for _ in range(runtime.member_tries):
            trajectory, error = await runtime.episode_runner.play(
                task, spent, assignment.key, own_turn_limit=runtime.own_turn_limit
            )
            if error is None:
                break
        ended, stop_reason = time.monotonic(), trajectory.stop_reason
        # Only the trajectory says so. In the row, a stop reason would mark the episode as one to grade.
        if no_room := error is not None and (error.stage, error.kind) == ("policy", NO_ROOM):
            trajectory.stop_reason = StopReason.CONTEXT_OVERFLOW
        await asyncio.sleep(0)  # so that rollouts are graded side by side, with that code in the CPU's caches
        prompt_tokens = completion_tokens = 0
        turns = trajectory.policy_turns
        oldest = turns[0].policy_version if turns else version
        for turn in turns:
            if oldest is not None:  # one turn of unknown weights makes the rollout's age unknown
                oldest = None if turn.policy_version is None else min(oldest, turn.policy_version)
            prompt_tokens += turn.prompt_tokens
            completion_tokens += turn.completion_tokens
        try:
            if abs(prompt_tokens) + abs(completion_tokens) >= _TOO_MANY_TOKENS:
                prompt_tokens = completion_tokens = 0
                raise ValueError("a token count is too large")
            body = bodies.encode_trajectory(trajectory, self._secrets)
        except Exception as problem:
            body, error = None, Failure("ledger", "unstorable", self._secrets.mask(plain_text(problem)))
            stop_reason = None
        others = trajectory.others
        if trajectory.tokens_withheld or (others and any(own.tokens_withheld for own in others.values())):
            runtime.episode_runner.count_withheld_tokens()
        if error is not None:
            result, grading_s = failed(error), 0.0
            if no_room:  # nothing broke: this task cannot be put to this model
                result = result._replace(status="cancelled")
        elif runtime.grading.staged:
            result, grading_s = Result(PLAYED), 0.0
        else:
            result, grading_s = await graded(runtime, trajectory, self._secrets)
        row = Row(
            assignment.key.task,
            assignment.key.variant,
            assignment.key.sample,
            assignment.attempt,
            assignment.quiet,
            *result,
            stop_reason and str(stop_reason),
            len(turns),
            prompt_tokens,
            completion_tokens,
            oldest,
            ended - began,
            spent.get("policy", 0.0),
            spent.get("environment", 0.0),
            grading_s,
            time.time(),
            token_events=events_of(trajectory),
        )
        return Record(row, body)
