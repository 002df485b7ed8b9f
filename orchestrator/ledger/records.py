"""What goes into the ledger and comes out of it."""

from typing import Any, NamedTuple

import msgspec

from orchestrator.types import Score, Task

PENDING = "pending"
PLAYED = "played"
"""The trajectory is stored and awaits its graders."""
GRADED = "graded"
"""It has its own scores and awaits the rest of its group."""
UNFINISHED = (PENDING, PLAYED, GRADED)
FINAL = "('scored', 'failed', 'cancelled')"
HELD_OUT = "task IN (SELECT task FROM draws WHERE draws.quiet)"
"""Matches the rollouts of `evaluate`, for which no feedback is ever sent."""


class Key(NamedTuple):
    task: int
    variant: int
    sample: int


class Assignment(msgspec.Struct, frozen=True):
    """A rollout that has no outcome yet."""

    key: Key
    attempt: int
    quiet: bool
    """Whether to send no feedback for it."""
    status: str
    task_id: str
    task_json: bytes
    unfinished_in_group: int

    def row(self, *columns: Any, **named: Any) -> "Row":
        """Takes the columns from `status` on."""
        return Row(*self.key, self.attempt, self.quiet, *columns, **named)


class Row(NamedTuple):
    """A row of the table `rollouts`, in column order."""

    task: int
    variant: int
    sample: int
    attempt: int
    quiet: bool
    status: str
    reward: float | None = None
    turn_rewards: str | None = None
    scores: str | None = None
    stage: str | None = None
    kind: str | None = None
    message: str | None = None
    stop_reason: str | None = None
    turns: int = 0
    prompt_tokens: int = 0
    completion_tokens: int = 0
    version: int | None = None
    seconds: float = 0.0
    policy_s: float = 0.0
    environment_s: float = 0.0
    grading_s: float = 0.0
    finished: float = 0.0
    token_events: str | None = None
    judge_tokens: str | None = None

    @property
    def key(self) -> Key:
        return Key(self.task, self.variant, self.sample)

    @property
    def final(self) -> bool:
        return self.status not in UNFINISHED

    @property
    def calls_owed(self) -> int:
        """To each sink: one that says it is complete and, if it was scored, one with the reward."""
        return 0 if self.quiet or self.status in UNFINISHED else 2 if self.status == "scored" else 1


class Record(NamedTuple):
    """One write. `body` is None if the trajectory is already stored, or if there is none."""

    row: Row
    body: bytes | None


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
