"""The state changes of a rollout, as guarded updates. Synchronous, and called from one thread.

    (no row) or pending -> played -> graded -> scored | failed | cancelled

A rollout only moves to the right, and may skip states. Only `retry_failed` and a regrade take one back,
under the next attempt.

A write from another attempt, or onto an outcome, changes nothing and owes no feedback.

Each step of a statement gives up the GIL and must win it back from the event loop, so this module moves
many rows per statement, and reads them back as one value.
"""

import itertools
import sqlite3
import time
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import msgspec

from orchestrator.ledger import outbox
from orchestrator.ledger.files import get_meta, transaction
from orchestrator.ledger.records import FINAL, GRADED, PENDING, PLAYED, Ack, Assignment, Key, Record, Row

_PAGE_TASKS = 512
_PAGE_BYTES = 8 * 2**20
_UPSERT = f"""INSERT INTO rollouts VALUES {{}} ON CONFLICT (task, variant, sample) DO UPDATE
    SET {", ".join(f"{column} = excluded.{column}" for column in Row._fields[5:])}
    WHERE attempt = excluded.attempt AND status != excluded.status
      AND (status IN ('{PENDING}', '{PLAYED}') OR (status = '{GRADED}' AND excluded.status IN {FINAL}))"""

_Page = list[tuple[int, msgspec.Raw, list[tuple[int, int, int, str]]]]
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
            stored = {sample: (attempt, bool(quiet), status) for sample, attempt, quiet, status in rows}
            finished = {sample for sample, _, _, status in rows if status not in (PENDING, PLAYED, GRADED)}
            unfinished = self._samples - len(finished)
            for sample in range(self._samples):
                if sample not in finished:
                    state = stored.get(sample, (1, False, PENDING))
                    yield Assignment(Key(no, self._variant, sample), *state, task_json, unfinished)


class Member(NamedTuple):
    assignment: Assignment
    scores: str | None
    seconds: float
    body: bytes


def commit(db: sqlite3.Connection, records: Sequence[Record], acks: Sequence[Ack] = ()) -> Sequence[Record]:
    """Write results, the feedback they owe and delivery progress at once. Returns what was accepted."""
    with transaction(db):
        records = _accept(db, records)
        bodies = [(*record.row[:3], record.body) for record in records if record.body is not None]
        _insert(db, "INSERT OR REPLACE INTO trajectories VALUES {}", bodies)
        now = time.time()
        owed = [
            (sink, *row[:4], row.status, repr(row.reward), row.turn_rewards, calls, now)
            for (sink,) in db.execute("SELECT name FROM sinks").fetchall()
            for row, _, _ in records
            if (calls := row.calls_owed)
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
                SELECT group_concat('[' || sample || ',' || attempt || ',' || quiet || ',"' || status || '"]')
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


def group(db: sqlite3.Connection, key: Key) -> list[Member]:
    """Every stored rollout of one task and variant."""
    rows = db.execute(
        """SELECT sample, attempt, quiet, status, scores, seconds, body
           FROM rollouts LEFT JOIN trajectories USING (task, variant, sample)
           WHERE (task, variant) = (?, ?) ORDER BY sample""",
        key[:2],
    )
    return [
        Member(Assignment(key._replace(sample=sample), attempt, bool(quiet), status), *rest)
        for sample, attempt, quiet, status, *rest in rows
    ]


def retry_failed(db: sqlite3.Connection) -> int:
    """Withdraw every failed or cancelled outcome. A whole trajectory is kept, and only graded again."""
    unscored = "status IN ('failed', 'cancelled')"
    with transaction(db):
        outbox.withdraw(db, f"{unscored} AND NOT quiet")
        db.execute(
            f"""DELETE FROM trajectories WHERE (task, variant, sample) IN (
                    SELECT task, variant, sample FROM rollouts WHERE {unscored} AND stop_reason IS NULL)"""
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
