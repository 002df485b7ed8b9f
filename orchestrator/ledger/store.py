"""The state changes of a rollout, as guarded updates. Synchronous, and called from one thread.

    (no row) or pending -> played -> graded -> scored | failed | cancelled

A rollout only moves to the right, and may skip states. Only `retry_failed` and a regrade take one back,
under the next attempt.

A write from another attempt, or onto an outcome, changes nothing and owes no feedback.

Each step of a statement gives up the GIL and must win it back from the event loop, so this module moves
many rows per statement, and reads them back as one value.
"""

import time
from collections.abc import Mapping, Sequence
from operator import attrgetter
from typing import Any

import msgspec
from msgspec import structs

from orchestrator.calls.usage import Usage
from orchestrator.ledger import images, outbox, spending
from orchestrator.ledger.connection import Connection, scalar, select
from orchestrator.ledger.files import transaction
from orchestrator.ledger.inserts import insert
from orchestrator.ledger.records import (
    FINAL,
    GRADED,
    HELD_OUT,
    PENDING,
    PLAYED,
    UNFINISHED,
    Ack,
    Assignment,
    Key,
    Record,
    Row,
)

_PAGE_TASKS = 512
_PAGE_BYTES = 8 * 2**20
_STATEMENT_BYTES = 2**19  # SQLite copies a statement's values, which costs more for each byte of a large one
_NO_END = 2**62
_UPSERT = f"""INSERT INTO rollouts {{}} ON CONFLICT (task, variant, sample) DO UPDATE
    SET {", ".join(f"{column} = excluded.{column}" for column in Row._fields[5:])}
    WHERE attempt = excluded.attempt AND status != excluded.status
      AND (status IN ('{PENDING}', '{PLAYED}') OR (status = '{GRADED}' AND excluded.status IN {FINAL}))"""

_StoredRow = tuple[int, int, int, str]
_StoredTask = tuple[int, str, int, int, int, msgspec.Raw, list[_StoredRow]]
_decode_page = msgspec.json.Decoder(list[_StoredTask]).decode


class OpenTask(msgspec.Struct, frozen=True):
    """One variant's rollouts of one task, of which some have no outcome yet."""

    no: int
    variant: int
    id: str
    samples: Sequence[int]
    quiet: bool
    json: bytes
    stored: Sequence[_StoredRow] = ()

    def assignments(self) -> list[Assignment]:
        states = dict.fromkeys(self.samples, (1, self.quiet, PENDING))
        for sample, attempt, quiet, status in self.stored:
            if status in UNFINISHED:
                states[sample] = (attempt, bool(quiet), status)
            else:
                del states[sample]
        return [
            Assignment(Key(self.no, self.variant, sample), *state, self.id, self.json, len(states))
            for sample, state in states.items()
        ]


def commit(
    db: Connection,
    records: Sequence[Record],
    acks: Sequence[Ack] = (),
    used: Mapping[str, Usage] | None = None,
) -> Sequence[Record]:
    """Write results, the feedback they owe, tokens used and delivery progress. Returns what was accepted."""
    with transaction(db):
        records = _accept(db, records)
        bodies = [(*row[:3], images.store_trajectory(db, body)) for row, body in records if body is not None]
        at_once = 1 + _STATEMENT_BYTES * len(bodies) // (1 + sum(len(row[3]) for row in bodies))
        for start in range(0, len(bodies), at_once):
            insert(db, "INSERT OR REPLACE INTO trajectories {}", bodies[start : start + at_once])
        now = time.time()
        owed = [
            (sink, *row[:4], row.status, repr(row.reward), row.turn_rewards, calls, now)
            for (sink,) in select(db, "SELECT name FROM sinks")
            for row, _ in records
            if (calls := row.calls_owed)
        ]
        insert(db, f"INSERT INTO outbox ({outbox.NEW_ROW}) {{}}", owed)
        outbox.acknowledge(db, acks)
        if used:
            spending.note_usage(db, used)
    return records


def unfinished(db: Connection, variant: int, after: int, share: int = 1) -> list[OpenTask]:
    """The variant's next open tasks past number `after`: a page, or one `share` of one."""
    task_set, samples, last, ended, largest = db.execute(
        """SELECT task_set, samples, last_task, ended, largest
           FROM variants JOIN task_sets ON task_sets.no = task_set WHERE variants.no = ?""",
        (variant,),
    ).fetchone()
    size = max(1, min(_PAGE_TASKS, _PAGE_BYTES // largest) // share)
    text = scalar(
        db,
        f"""SELECT group_concat('[' || no || ',' || json_quote(id) || ',' || first || ',' || size || ','
                || coalesce((SELECT quiet FROM draws WHERE task = page.no), 0)
                || ',' || body || ',[' || coalesce((
                SELECT group_concat('[' || sample || ',' || attempt || ',' || quiet || ',"' || status || '"]')
                FROM rollouts WHERE task = page.no AND variant = :variant), '') || ']]')
            FROM (SELECT no, id, first, coalesce(size, :samples) AS size, body
                  FROM tasks INDEXED BY tasks_by_set
                  WHERE task_set = :set AND no > :after AND no <= :last AND coalesce(size, :samples) > (
                    SELECT count(*) FROM rollouts
                    WHERE task = no AND variant = :variant AND status IN {FINAL})
                  ORDER BY no LIMIT :size) AS page""",
        {"set": task_set, "after": after, "last": last or _NO_END}
        | {"variant": variant, "samples": samples, "size": size},
    )
    page = [
        OpenTask(no, variant, task_id, range(first, first + count), bool(quiet), bytes(body), rows)
        for no, task_id, first, count, quiet, body, rows in _decode_page(f"[{text or ''}]")
    ]
    if ended == "removed":  # only a regrade asks, and must not wait for rollouts that will never be played
        played = [[row for row in task.stored if row[3] != PENDING] for task in page]
        pairs = zip(page, played, strict=True)
        page = [structs.replace(task, samples=[row[0] for row in rows], stored=rows) for task, rows in pairs]
    return sorted(page, key=attrgetter("no"))


def stored(db: Connection, task: int, variant: int, sample: int | None = None) -> list[Record]:
    """One rollout as it is stored, or every one of its group."""
    rows = db.execute(
        f"""SELECT rollouts.*, body FROM rollouts LEFT JOIN trajectories USING (task, variant, sample)
            WHERE (task, variant) = (?, ?) AND {"? IS NULL" if sample is None else "sample = ?"}
            ORDER BY sample""",
        (task, variant, sample),
    )
    return [Record(Row(*row), body and images.load_trajectory(db, body)) for *row, body in rows]


def was_scored(db: Connection, key: Key) -> bool:
    """Whether it had a reward before a regrade."""
    query = "SELECT 1 FROM earlier WHERE (task, variant, sample) = (?, ?, ?) AND reward IS NOT NULL"
    return bool(scalar(db, query, key))


def retry_failed(db: Connection) -> int:
    """Withdraw every failed or cancelled outcome. A whole trajectory is kept, and only graded again."""
    unscored = """status IN ('failed', 'cancelled')
                  AND variant NOT IN (SELECT no FROM variants WHERE ended = 'removed')"""
    with transaction(db):
        # Only the server that played such an episode could have graded it.
        db.execute(f"UPDATE rollouts SET stop_reason = NULL WHERE {unscored} AND kind = 'episode_lost'")
        outbox.withdraw(db, unscored)
        keep_token_counts(db, f"{unscored} AND stop_reason IS NULL")
        db.execute(
            f"""DELETE FROM trajectories WHERE (task, variant, sample) IN (
                    SELECT task, variant, sample FROM rollouts WHERE {unscored} AND stop_reason IS NULL)"""
        )
        return db.execute(
            f"""UPDATE rollouts SET attempt = attempt + 1, scores = NULL, stage = NULL, kind = NULL,
                    message = NULL, quiet = {HELD_OUT},
                    status = CASE WHEN stop_reason IS NULL THEN '{PENDING}' ELSE '{PLAYED}' END
                WHERE {unscored}"""
        ).rowcount


def keep_token_counts(db: Connection, rollouts: str, values: Sequence[Any] = ()) -> None:
    """Add the tokens of these rollouts to their variants before the rows are reset, so that budgets hold."""
    spent = db.execute(
        f"""SELECT sum(prompt_tokens), sum(completion_tokens), variant FROM rollouts
            WHERE {rollouts} GROUP BY +variant""",
        values,
    )
    db.executemany(
        """UPDATE variants SET gone_prompt_tokens = gone_prompt_tokens + ?,
               gone_completion_tokens = gone_completion_tokens + ? WHERE no = ?""",
        spent.fetchall(),
    )


def _accept(db: Connection, records: Sequence[Record]) -> Sequence[Record]:
    db.execute("SAVEPOINT batch")
    if insert(db, _UPSERT, [record.row for record in records]) == len(records):
        return records
    db.execute("ROLLBACK TO batch")
    return [record for record in records if insert(db, _UPSERT, [record.row])]
