"""Group commit: whatever gathers while one transaction is written becomes the next.

SQLite runs on one thread, off the event loop. What waits for it is bounded in rows and in bytes, which
bounds both memory and what a crash makes us redo.
"""

import asyncio
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

from orchestrator.calls.gates import Slots
from orchestrator.calls.usage import Usage
from orchestrator.config.load import Variant
from orchestrator.errors import ConfigError, StopRun
from orchestrator.ledger import files, store
from orchestrator.ledger.connection import ERRORS, Connection, Damaged, LedgerError, explain
from orchestrator.ledger.plan import Planned, prepare
from orchestrator.ledger.records import Ack, Record
from orchestrator.ledger.redo import Consent
from orchestrator.telemetry.stats import Telemetry
from orchestrator.util import plugins
from orchestrator.util.secrets import Secrets

T = TypeVar("T")

MOST_WAITING_BYTES = 64 * 2**20
FEWEST_WAITING_ROWS = 32
CHECK_EVERY_S = 1.0
"""How often the run directory is looked at. A look on every commit would slow the run."""
DAMAGED = "damaged_ledger"
LEDGER_FAULTS = ("disk", DAMAGED)
"""The kinds of `StopRun` that the ledger raises. A run can resume after the first, but not the second."""


class Ledger:
    """An open run directory. All use of the connection goes through `call`, which runs it on the ledger's
    one thread and turns every failure of the ledger into a `StopRun` that names the cause."""

    db: Connection
    run_id: str

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._thread = plugins.Threads(limit=1)
        self._directory = files.RunDirectory(folder)
        self._closing = False

    async def open(self) -> None:
        self.db = await self._thread.call(self._directory.open)
        self.run_id = self._directory.run_id

    async def plan(
        self,
        variants: Sequence[Variant],
        secrets: Secrets,
        config_path: Path | None = None,
        consent: Consent | None = None,
    ) -> list[Planned]:
        try:
            return await self.call(
                prepare, self.db, variants, secrets, config_path, lambda: self._closing, consent
            )
        except StopRun as error:
            raise ConfigError(str(error)) from None

    async def call(self, function: Callable[..., T], *args: Any) -> T:
        try:
            result: T = await self._thread.call(function, *args)
        except (LedgerError, *ERRORS) as error:
            cause = error if isinstance(error, LedgerError) else explain(self.folder / files.LEDGER, error)
            try:
                await self._thread.call(self._directory.check)  # a deleted directory causes odd errors
            except LedgerError as deeper:
                cause = deeper
            raise StopRun(str(cause), kind=DAMAGED if isinstance(cause, Damaged) else "disk") from error
        return result

    async def check(self) -> None:
        """Raises `StopRun` if the directory's files were deleted, moved or replaced."""
        await self.call(self._directory.check)

    async def aclose(self) -> None:
        self._closing = True
        try:
            await self._thread.call(self._directory.close)
        finally:
            self._thread.close()


class Commit:
    """What one transaction writes."""

    def __init__(self) -> None:
        self.records: list[Record] = []
        self.weight = 0
        """The room that they take."""
        self.acks: list[tuple[Ack, Callable[[], None]]] = []
        self.committed = asyncio.Event()


class Writer:
    """Commits results and delivery progress in batches. Nothing is announced before it is committed, and
    `run` ends without an error only if the run directory still holds it all."""

    def __init__(
        self,
        ledger: Ledger,
        telemetry: Telemetry,
        concurrency: int,
        on_commit: Callable[[Sequence[Record]], None],
    ) -> None:
        self._ledger = ledger
        self._on_commit = on_commit
        self._stage = telemetry.stage("ledger")
        rows = self._stage.capacity = max(2 * concurrency, FEWEST_WAITING_ROWS)
        self._room = Slots(rows, self._stage, "disk")
        self._bytes_per_row = MOST_WAITING_BYTES // rows
        self._next = Commit()
        self._latest = Commit()
        self._latest.committed.set()
        self._wake = asyncio.Event()
        self._finishing = False
        self._check_due = True
        self.tokens_used: Callable[[Sequence[Record]], dict[str, Usage]] = lambda _: {}
        """Gives the counts to commit together with these records."""

    async def put(self, *records: Record) -> Commit:
        """Waits for room, not for the commit. The records share one transaction."""
        if not self._room.try_acquire():
            await self._room.acquire()
        batch = self._latest = self._next
        weight = len(records)
        for _, body in records:  # a large row takes the room of several
            weight += len(body or b"") // self._bytes_per_row
        self._room.used += weight - 1
        batch.weight += weight
        batch.records += records
        self._stage.queued += len(records)
        self._wake.set()
        return batch

    def acknowledge(self, ack: Ack, then: Callable[[], None]) -> None:
        self._next.acks.append((ack, then))
        self._wake.set()

    async def flushed(self) -> None:
        """Wait until everything put so far is committed."""
        await self._latest.committed.wait()

    def finish(self) -> None:
        """Have `run` return once everything so far is committed."""
        self._finishing = True
        self._wake.set()

    async def run(self) -> None:
        """Raises `StopRun` if the ledger fails. Nothing of the failed batch is then announced or sent."""
        while self._next.records or self._next.acks or not self._finishing:
            if self._check_due:
                await self._ledger.check()
                self._check_due = False
                asyncio.get_running_loop().call_later(CHECK_EVERY_S, self._request_check)
            elif self._next.records or self._next.acks:
                batch, self._next = self._next, Commit()
                self._on_commit(await self._commit(batch))
                for _, then in batch.acks:
                    then()
                batch.committed.set()
                self._room.release(batch.weight)
            else:
                self._wake.clear()
                await self._wake.wait()
        await self._ledger.check()

    def _request_check(self) -> None:
        self._check_due = True
        self._wake.set()

    async def _commit(self, batch: Commit) -> Sequence[Record]:
        stage, began = self._stage, time.monotonic()
        stage.queued -= len(batch.records)
        stage.in_flight = len(batch.records)
        try:
            acks, used = [ack for ack, _ in batch.acks], self.tokens_used(batch.records)
            accepted = await self._ledger.call(store.commit, self._ledger.db, batch.records, acks, used)
        except StopRun as fault:
            stage.error(fault)
            raise
        finally:
            stage.in_flight = 0
        stage.done(time.monotonic() - began)
        return accepted
