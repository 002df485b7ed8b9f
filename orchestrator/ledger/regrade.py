"""Opens a new round of grading. The scores it replaces are kept, and the episodes are not played again."""

import sqlite3

from orchestrator import codec
from orchestrator.config.job import JobConfig
from orchestrator.errors import ConfigError
from orchestrator.ledger import outbox
from orchestrator.ledger.files import get_meta, set_meta, transaction
from orchestrator.ledger.records import FINAL, GRADED, PLAYED, decode_task
from orchestrator.secrets import Secrets

_WHOLE = f"status IN {FINAL} AND stop_reason IS NOT NULL"


def begin(db: sqlite3.Connection, job: JobConfig, secrets: Secrets, *, feedback: bool) -> None:
    """If the same regrade was interrupted, this leaves it to go on where it stopped."""
    with transaction(db):
        _check_tasks(db, job)
        wanted = codec.loads(secrets.mask_json(codec.dumps(job.grading_identity())))
        request = codec.dumps([wanted, feedback]).decode()
        if feedback:
            outbox.register(db, [sink.label for sink in job.feedback])
        unfinished = db.execute(f"SELECT 1 FROM rollouts WHERE status IN ('{PLAYED}', '{GRADED}')").fetchone()
        if not (unfinished and get_meta(db, "regrading") == request):
            _new_round(db, feedback=feedback)
        for no, identity in db.execute("SELECT no, identity FROM variants").fetchall():
            updated = codec.dumps(codec.loads(identity) | wanted).decode()
            db.execute("UPDATE variants SET identity = ? WHERE no = ?", (updated, no))
        set_meta(
            db, regrading=request, max_failure_rate=job.max_failure_rate, pass_threshold=job.pass_threshold
        )


def end(db: sqlite3.Connection) -> None:
    set_meta(db, regrading=None)


def _check_tasks(db: sqlite3.Connection, job: JobConfig) -> None:
    for (body,) in db.execute("SELECT body FROM tasks"):
        task = decode_task(body)
        for grader in job.all_graders:
            if problem := grader.check_task(task):
                raise ConfigError(
                    f"the {grader.label} grader cannot grade the stored task {task.id!r}: {problem}"
                )


def _new_round(db: sqlite3.Connection, *, feedback: bool) -> None:
    db.execute(
        f"""INSERT INTO earlier SELECT task, variant, sample,
                (SELECT coalesce(max(round), 0) + 1 FROM earlier),
                reward, scores, stage, kind, message FROM rollouts WHERE {_WHOLE}"""
    )
    if feedback:
        outbox.withdraw(db, f"{_WHOLE} OR status IN ('{PLAYED}', '{GRADED}')")
        db.execute("UPDATE rollouts SET quiet = 0 WHERE quiet")
    db.execute(f"UPDATE rollouts SET status = '{PLAYED}', scores = NULL WHERE status = '{GRADED}'")
    db.execute(
        f"""UPDATE rollouts SET status = '{PLAYED}', attempt = attempt + 1, quiet = ?, reward = NULL,
                turn_rewards = NULL, scores = NULL, stage = NULL, kind = NULL, message = NULL
            WHERE {_WHOLE}""",
        (not feedback,),
    )
