"""What goes into the ledger and comes out of it."""

import time
from typing import NamedTuple

import msgspec

from orchestrator import codec
from orchestrator.secrets import Secrets
from orchestrator.types import Rollout, Score, Task

PENDING = "pending"
PLAYED = "played"
"""The trajectory is stored and awaits its graders."""
GRADED = "graded"
"""It has its own scores and awaits the rest of its group."""
FINAL = "('scored', 'failed', 'cancelled')"


def calls_for(status: str) -> int:
    return 2 if status == "scored" else 1


class Key(NamedTuple):
    task: int
    variant: int
    sample: int


class Assignment(NamedTuple):
    """A rollout that has no outcome yet."""

    key: Key
    attempt: int
    quiet: bool
    status: str
    task_json: bytes = b""
    unfinished_in_group: int = 0


class Row(NamedTuple):
    """A row of the table `rollouts`, in column order."""

    task: int
    variant: int
    sample: int
    attempt: int
    quiet: bool
    status: str
    reward: float | None
    turn_rewards: str | None
    scores: str | None
    stage: str | None
    kind: str | None
    message: str | None
    stop_reason: str | None
    turns: int
    prompt_tokens: int
    completion_tokens: int
    seconds: float
    finished: float

    @property
    def calls_owed(self) -> int:
        """To each sink."""
        return 0 if self.quiet or self.status in (PLAYED, GRADED) else calls_for(self.status)


class Record(NamedTuple):
    """One write. `body` is None if the trajectory is already stored, or if there is none."""

    row: Row
    body: bytes | None
    rollout: Rollout | None = None
    """Handed back once the outcome is committed."""


class Ack(NamedTuple):
    """How far the calls of one outbox row have got. An `error` of None means that all are delivered."""

    no: int
    sent: int
    tries: int = 0
    due: float = 0.0
    dead: bool = False
    error: str | None = None


decode_task = msgspec.json.Decoder(Task).decode
decode_scores = msgspec.json.Decoder(dict[str, Score]).decode


def row_for(assignment: Assignment, rollout: Rollout, secrets: Secrets, status: str | None = None) -> Row:
    trajectory, error = rollout.trajectory, rollout.error
    turns = trajectory.turns if trajectory else ()
    prompt_tokens = completion_tokens = 0
    for turn in turns:
        prompt_tokens += turn.prompt_tokens
        completion_tokens += turn.completion_tokens
    return Row(
        *assignment.key,
        assignment.attempt,
        assignment.quiet,
        status or rollout.status.value,
        rollout.reward,
        codec.dumps(rollout.turn_rewards).decode() if rollout.turn_rewards else None,
        secrets.mask_json(codec.dumps(rollout.scores)).decode() if rollout.scores else None,
        error.stage if error else None,
        error.kind if error else None,
        error.message if error else None,
        trajectory.stop_reason.value if trajectory and trajectory.stop_reason else None,
        len(turns),
        prompt_tokens,
        completion_tokens,
        rollout.seconds,
        time.time(),
    )
