"""Plays an episode at most once, across restarts, for a policy whose server keeps every turn.

A pending row is committed before the first model call. A rollout that is found with one was cut short, and
fails: the reward of a second try would apply to the turns of both.
"""

import time
from contextvars import ContextVar

from orchestrator.episodes.outcomes import failed
from orchestrator.episodes.runtime import VariantRuntime
from orchestrator.executors.base import Executor
from orchestrator.ledger import store
from orchestrator.ledger.records import PENDING, Assignment, Record, Row
from orchestrator.ledger.writer import Commit, Ledger, Writer
from orchestrator.types import Failure

_BEGUN = Failure(
    "policy",
    "interrupted",
    "an earlier try began this episode. The trainer holds those turns, so it cannot be played again",
)


class _Beginning:
    def __init__(self, writer: Writer, row: Row) -> None:
        self._writer, self._row = writer, row
        self._commit: Commit | None = None

    async def record(self) -> None:
        self._commit = self._commit or await self._writer.put(Record(self._row, None))
        await self._commit.committed.wait()


_beginning: ContextVar[_Beginning] = ContextVar("beginning")


async def record_beginning() -> None:
    """For the policy, before each call. An episode that never got this far can still be played later."""
    if (beginning := _beginning.get(None)) is not None:
        await beginning.record()


async def play_once(
    executor: Executor, runtime: VariantRuntime, assignment: Assignment, ledger: Ledger, writer: Writer
) -> Record:
    row = assignment.row(PENDING, finished=time.time())
    if await ledger.call(store.stored, ledger.db, *assignment.key):
        return Record(failed(_BEGUN).onto(row), None)
    _beginning.set(_Beginning(writer, row))
    if runtime.episode_runner is None:  # the policy is in a worker, which cannot reach the ledger
        await record_beginning()
    return await executor.play(runtime, assignment)
