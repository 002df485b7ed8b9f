"""The state changes of a rollout, as guarded updates. Synchronous, and called from one thread.

    (no row) or pending -> played -> scored | failed | cancelled
    (no row) or pending ----------> scored | failed | cancelled
    failed | cancelled -> pending or played, under the next attempt, only by `retry_failed`

A write from another attempt, or onto an outcome, changes nothing and owes no feedback.

Each step of a statement gives up the GIL and must win it back from the event loop, so this module moves
many rows per statement, and reads them back as one value.
"""

import itertools
import sqlite3
import time
from collections.abc import Iterator, Sequence
from typing import Any

import msgspec

from orchestrator.ledger import outbox
from orchestrator.ledger.files import get_meta, transaction
from orchestrator.ledger.records import FINAL, PENDING, PLAYED, Ack, Assignment, Key, Record, Row

_PAGE_TASKS = 512
_PAGE_BYTES = 8 * 2**20
_UPSERT = f"""INSERT INTO rollouts VALUES {{}} ON CONFLICT (task, variant, sample) DO UPDATE
    SET {", ".join(f"{column} = excluded.{column}" for column in Row._fields[4:])}
    WHERE attempt = excluded.attempt
      AND (status = '{PENDING}' OR (status = '{PLAYED}' AND excluded.status != '{PLAYED}'))"""

_Page = list[tuple[int, msgspec.Raw, list[tuple[int, int, str]]]]
_decode_page = msgspec.json.Decoder(_Page).decode


class Page:
    """Consecutive tasks that still have work."""

    def __init__(self, tasks: _Page, variant: int, samples: int) -> None:
        self._tasks = sorted(tasks, key=lambda task: task[0])
        self._variant = variant
        self._samples = samples
        self.last = self._tasks[-1][0]

    def __iter__(self) -> Iterator[Assignment]:
        for no, body, rows in self._tasks:
            task_json = bytes(body)
            stored = {sample: (attempt, status) for sample, attempt, status in rows}
            for sample in range(self._samples):
                attempt, status = stored.get(sample, (1, PENDING))
                if status in (PENDING, PLAYED):
                    yield Assignment(Key(no, self._variant, sample), attempt, task_json, status == PLAYED)


def commit(db: sqlite3.Connection, records: Sequence[Record], acks: Sequence[Ack] = ()) -> Sequence[Record]:
    """Write results, the feedback they owe and delivery progress at once. Returns what was accepted."""
    with transaction(db):
        records = _accept(db, records)
        bodies = [(*record.row[:3], record.body) for record in records if record.body is not None]
        _insert(db, "INSERT OR REPLACE INTO trajectories VALUES {}", bodies)
        now = time.time()
        owed = [
            (sink, *row[:3], outbox.calls_for(row.status), repr(row.reward), now)
            for (sink,) in db.execute("SELECT name FROM sinks").fetchall()
            for row, _, _ in records
            if row.status != PLAYED
        ]
        _insert(db, f"INSERT INTO outbox {outbox.NEW_ROW} VALUES {{}}", owed)
        outbox.acknowledge(db, acks)
    return records


def unfinished(db: sqlite3.Connection, after: int) -> Page | None:
    """The next tasks past number `after` that have a rollout without an outcome."""
    variant, samples = db.execute("SELECT no, samples FROM variants").fetchone()
    size = max(1, min(_PAGE_TASKS, _PAGE_BYTES // get_meta(db, "largest_task")))
    (text,) = db.execute(
        f"""SELECT group_concat('[' || no || ',' || body || ',[' || coalesce((
                SELECT group_concat('[' || sample || ',' || attempt || ',"' || status || '"]')
                FROM rollouts WHERE task = page.no AND variant = :variant), '') || ']]')
            FROM (SELECT no, body FROM tasks WHERE no > :after AND :samples > (
                    SELECT count(*) FROM rollouts
                    WHERE task = no AND variant = :variant AND status IN {FINAL})
                  ORDER BY no LIMIT :size) AS page""",
        {"after": after, "variant": variant, "samples": samples, "size": size},
    ).fetchone()
    return Page(_decode_page(f"[{text}]"), variant, samples) if text else None


def played(db: sqlite3.Connection, key: Key) -> tuple[bytes, float]:
    """A stored trajectory, and the seconds it took."""
    body, seconds = db.execute(
        """SELECT body, seconds FROM trajectories JOIN rollouts USING (task, variant, sample)
           WHERE (task, variant, sample) = (?, ?, ?)""",
        key,
    ).fetchone()
    return body, seconds


def retry_failed(db: sqlite3.Connection) -> int:
    """Withdraw every failed or cancelled outcome. A whole trajectory is kept, and only graded again."""
    withdrawn = "(task, variant, sample) IN (SELECT task, variant, sample FROM rollouts WHERE {})"
    unscored = "status IN ('failed', 'cancelled')"
    with transaction(db):
        # An undelivered notice of the old outcome must not arrive after the new one.
        db.execute(f"DELETE FROM outbox WHERE {withdrawn.format(unscored)}")
        db.execute(
            f"DELETE FROM trajectories WHERE {withdrawn.format(f'{unscored} AND stop_reason IS NULL')}"
        )
        return db.execute(
            f"""UPDATE rollouts SET attempt = attempt + 1, scores = NULL, stage = NULL, kind = NULL,
                    message = NULL,
                    status = CASE WHEN stop_reason IS NULL THEN '{PENDING}' ELSE '{PLAYED}' END
                WHERE {unscored}"""
        ).rowcount


def _accept(db: sqlite3.Connection, records: Sequence[Record]) -> Sequence[Record]:
    db.execute("SAVEPOINT batch")
    if _insert(db, _UPSERT, [record.row for record in records]) == len(records):
        return records
    db.execute("ROLLBACK TO batch")
    return [record for record in records if _insert(db, _UPSERT, [record.row])]


def _insert(db: sqlite3.Connection, statement: str, rows: Sequence[Sequence[Any]]) -> int:
    if not rows:
        return 0
    marks = f"({','.join('?' * len(rows[0]))})"
    most = min(db.getlimit(sqlite3.SQLITE_LIMIT_VARIABLE_NUMBER), 32_000) // len(rows[0])
    changed = 0
    for start in range(0, len(rows), most):
        chunk = rows[start : start + most]
        values = list(itertools.chain.from_iterable(chunk))
        changed += db.execute(statement.format(",".join([marks] * len(chunk))), values).rowcount
    return changed
