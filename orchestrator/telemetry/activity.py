"""What each rollout is waiting for. Code that waits leaves a note, which is read only if somebody asks."""

import contextlib
import time
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import NamedTuple, Protocol

from msgspec import Struct

_CALLS = {
    "policy": "the model's reply",
    "environment": "the environment",
    "sessions": "a session's health check",
    "grading": "the grader",
    "judge": "the judge's reply",
}
_HOLDS = {
    "retry": "a retry",
    "outage": "the end of an outage",
    "retry_after": "the end of a wait that the service asked for",
    "max_concurrency": "a free place under max_concurrency",
    "paused": "the trainer to resume",
    "sessions": "a session",
    "graders": "a free place at the graders",
    "workers": "a free process",
    "cores": "a free core",
    "permit": "the coordinator's permit to call",
    "disk": "the disk",
}
_MOST_REASON_CHARS = 300

Wording = Callable[[BaseException], str]
"""Gives a fault's text, with secrets masked."""


class _Stage(Protocol):
    stage: str

    @property
    def title(self) -> str: ...


class Cause(NamedTuple):
    fault: BaseException | None = None
    until: float | None = None
    """On the monotonic clock."""
    limit: str | None = None
    """If a call that is under way is in fact held."""


Explain = Callable[[], Cause]
Wait = tuple[_Stage, float, str | None, Explain | None]
"""Where, since when, and the limit that holds the rollout. With no limit, a call is under way."""


class Doing(Struct, kw_only=True):
    """The part of `InFlight` that changes. It holds no time of day, since workers' clocks may differ."""

    stage: str = "scheduler"
    turn: int | None = None
    worker: str | None = None
    replica: str | None = None
    waits_for: str = "its turn on the event loop"
    waited_s: float | None = None
    reason: str | None = None
    seconds_left: float | None = None


class Elsewhere(Protocol):
    def doing(self, here: Doing | None) -> Doing:
        """`here` is what holds the rollout in this process, if anything does."""


class Activity(Struct, eq=False, kw_only=True):
    """The notes of one rollout. It has several waits when they are nested, or when its calls overlap."""

    waits: dict[object, Wait] = {}
    replies: Callable[[], int] | None = None
    """Counts the model's replies in the current attempt."""
    has_agent: bool = False
    replica: str | None = None
    retried: tuple[_Stage, BaseException] | None = None
    """The fault of the last try, while a call or the episode is being tried again."""
    elsewhere: Elsewhere | None = None
    """While a worker plays it."""
    number: int | None = None
    """In that worker: the number by which the coordinator knows it."""

    def describe(self, wording: Wording) -> Doing:
        replies = self.replies() if self.replies else 0
        doing = Doing(turn=replies or None, replica=self.replica)
        if self.waits:
            stage, since, limit, explain = next(reversed(self.waits.values()))
            now, (fault, until, held_by) = time.monotonic(), explain() if explain else Cause()
            if fault is None and self.retried and self.retried[0] is stage:
                fault = self.retried[1]
            doing.stage, doing.waited_s = stage.title, now - since
            doing.waits_for = self._words(stage, held_by or limit)
            doing.turn = replies + 1 if stage.stage == "policy" else doing.turn
            doing.reason = None if fault is None else wording(fault)[:_MOST_REASON_CHARS]
            doing.seconds_left = None if until is None else max(0.0, until - now)
        return self.elsewhere.doing(doing if self.waits else None) if self.elsewhere else doing

    def _words(self, stage: _Stage, limit: str | None) -> str:
        if limit is not None:
            return hold_in_words(limit)
        if self.has_agent and stage.stage == "environment":
            return "the agent"
        return _CALLS.get(stage.stage, "an answer")


current: ContextVar[Activity | None] = ContextVar("activity", default=None)


def hold_in_words(limit: str) -> str:
    return _HOLDS.get(limit, f"its turn under {limit}")


def own() -> Activity:
    """That of the rollout which this task serves. If it serves none, nobody will read the notes."""
    return current.get() or Activity()


@contextlib.contextmanager
def waiting(stage: _Stage, limit: str | None = None, explain: Explain | None = None) -> Iterator[None]:
    waits, key = own().waits, object()
    waits[key] = (stage, time.monotonic(), limit, explain)
    try:
        yield
    finally:
        del waits[key]
