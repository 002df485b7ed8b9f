"""Writes a job's plan into the ledger, or checks it against the plan that is there.

Every task is read and checked before any rollout starts. A run can only grow: whatever would mix
results of different experiments is refused, with the difference named, and nothing is changed.
"""

import hashlib
import sqlite3
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from orchestrator import codec
from orchestrator.config.job import JobConfig
from orchestrator.errors import ConfigError
from orchestrator.ledger import outbox
from orchestrator.ledger.files import get_meta, set_meta, transaction
from orchestrator.secrets import Secrets
from orchestrator.tasks.source import place, read_tasks

VARIANT = "default"
_ELSEWHERE = "Undo the change to resume, or choose another --out to start a new run."


def prepare(
    db: sqlite3.Connection,
    job: JobConfig,
    secrets: Secrets,
    config_path: Path | None,
    abandoned: Callable[[], bool],
) -> None:
    with transaction(db):
        # A run that stopped before its first result, on a wrong model name say, is free to change.
        started = db.execute("SELECT 1 FROM rollouts LIMIT 1").fetchone() is not None
        if not started:
            db.execute("DELETE FROM variants")
            db.execute("DELETE FROM tasks")
        _plan_variant(db, job, secrets)
        fingerprint = _fingerprint(job)
        if not (started and fingerprint and fingerprint == get_meta(db, "tasks_fingerprint")):
            _plan_tasks(db, job, abandoned, extending=started)
        outbox.register(db, [sink.label for sink in job.feedback])
        set_meta(
            db,
            config=config_path and bytes(config_path.absolute()),
            tasks_fingerprint=fingerprint,
            max_failure_rate=job.max_failure_rate,
            pass_threshold=job.pass_threshold,
            simulated=job.policy.simulated,
        )


def _plan_variant(db: sqlite3.Connection, job: JobConfig, secrets: Secrets) -> None:
    identity = secrets.mask_json(codec.dumps(job.identity())).decode()
    stored = db.execute("SELECT identity, samples FROM variants WHERE name = ?", (VARIANT,)).fetchone()
    if stored is None:
        db.execute("INSERT INTO variants VALUES (0, ?, ?, ?)", (VARIANT, identity, job.rollouts_per_task))
        return
    changes = list(_differences(codec.loads(stored[0]), codec.loads(identity)))
    if job.rollouts_per_task < stored[1]:
        changes.append(
            f"rollouts_per_task was {stored[1]} and is now {job.rollouts_per_task}; it can only grow"
        )
    if changes:
        regrade = all(change.startswith(tuple(job.grading_identity())) for change in changes)
        advice = (
            "To score its trajectories with these graders, use `rollout regrade`." if regrade else _ELSEWHERE
        )
        raise ConfigError("\n  ".join(["this run has other settings:", *changes]) + f"\n{advice}")
    db.execute("UPDATE variants SET samples = ? WHERE name = ?", (job.rollouts_per_task, VARIANT))


def _differences(old: Any, new: Any, path: str = "") -> Iterator[str]:
    if isinstance(old, dict | None) and isinstance(new, dict | None) and (old or new):
        old, new = old or {}, new or {}
        for key in {**old, **new}:
            yield from _differences(old.get(key), new.get(key), f"{path}.{key}".lstrip("."))
    elif old != new:
        yield f"{path} was {_brief(old)} and is now {_brief(new)}"


def _brief(value: Any) -> str:
    text = "unset" if value is None else codec.dumps(value).decode()
    return text if len(text) <= 100 else f"{text[:97]}..."


def _fingerprint(job: JobConfig) -> str | None:
    """Changes whenever the tasks might have, so that resuming need not parse them again."""
    path = job.tasks.path
    if path is None or not path.is_file():
        return None
    try:
        with path.open("rb") as file:
            digest = hashlib.file_digest(file, "sha256")
    except OSError:
        return None  # reading the tasks will say why
    digest.update(job.tasks.model_dump_json(exclude={"path"}).encode())
    return digest.hexdigest()


def _plan_tasks(
    db: sqlite3.Connection, job: JobConfig, abandoned: Callable[[], bool], *, extending: bool
) -> None:
    limit = job.tasks.limit
    (known,) = db.execute("SELECT count(*) FROM tasks").fetchone()
    if limit is not None and limit < known:
        raise ConfigError(f"this run has {known:,} tasks, more than the limit of {limit:,}. {_ELSEWHERE}")
    # In the ledger's own file, since the temporary folder of a cluster node is often tiny or in memory.
    db.execute(
        "CREATE TABLE incoming (no INTEGER PRIMARY KEY, id TEXT NOT NULL UNIQUE, line, rank, body TEXT)"
    )
    _stage(db, job, abandoned)
    if extending:
        _refuse_changed_tasks(db, job)
    db.execute(
        f"""INSERT INTO tasks (id, body) SELECT id, body FROM incoming WHERE no IN (
                SELECT no FROM incoming WHERE {"id NOT IN (SELECT id FROM tasks)" if known else "true"}
                ORDER BY rank, no LIMIT ?)
            ORDER BY rank, no"""
        if job.tasks.shuffle is not None or known
        else "INSERT INTO tasks (id, body) SELECT id, body FROM incoming ORDER BY no LIMIT ?",
        (-1 if limit is None else limit - known,),
    )
    db.execute("DROP TABLE incoming")


def _stage(db: sqlite3.Connection, job: JobConfig, abandoned: Callable[[], bool]) -> None:
    config, graders, largest = job.tasks, job.all_graders, 0
    salt = None if config.shuffle is None else f"{config.shuffle}:"
    insert = db.cursor().execute
    for count, (task, line, generated_id) in enumerate(
        read_tasks(config, needs_prompt=job.environment.needs_prompt), 1
    ):
        for grader in graders:
            if problem := grader.check_task(task):
                raise ConfigError(
                    f"{place(config, line)}: the {grader.label} grader cannot grade this task: {problem}"
                )
        while True:
            # Ranking by a hash of the id keeps a seed's order when rows are added or moved.
            rank = salt and hashlib.blake2b(f"{salt}{task.id}".encode(), digest_size=8).digest()
            body = codec.dumps(task).decode()
            try:
                insert("INSERT INTO incoming VALUES (NULL, ?, ?, ?, ?)", (task.id, line, rank, body))
                break
            except sqlite3.IntegrityError:
                (first,) = db.execute("SELECT line FROM incoming WHERE id = ?", (task.id,)).fetchone()
                if not generated_id:
                    raise ConfigError(
                        f"{place(config, line)}: the id {task.id!r} is also at {place(config, first)}. "
                        "Make the ids distinct, or set tasks.id to null to have them generated."
                    ) from None
                task.id = _next_copy(db, task.id)
        largest = max(largest, len(body))
        if salt is None and count == config.limit:
            break
        if abandoned():
            raise InterruptedError
    set_meta(db, largest_task=largest)


def _next_copy(db: sqlite3.Connection, task_id: str) -> str:
    """Identical rows without ids are separate tasks: ID, ID-00000002 and so on."""
    (last,) = db.execute(
        "SELECT max(id) FROM incoming WHERE id > ?1 || '-' AND id < ?1 || '.'", (task_id,)
    ).fetchone()
    suffix = last.rpartition("-")[2] if last else "1"
    return f"{task_id}-{int(suffix) + 1:08}" if suffix.isdecimal() else f"{last}-"


def _refuse_changed_tasks(db: sqlite3.Connection, job: JobConfig) -> None:
    candidates = db.execute(
        """SELECT id, tasks.body, incoming.body, line FROM tasks LEFT JOIN incoming USING (id)
           WHERE incoming.body IS NOT tasks.body ORDER BY tasks.no"""
    )
    try:
        for task_id, old, new, line in candidates:
            if new is None:
                row = _brief(codec.loads(old).get("row"))
                raise ConfigError(
                    f"the task {task_id!r} of this run was changed or removed: {row}\n{_ELSEWHERE}"
                )
            # The text also differs when only the order of the columns does.
            if changes := sorted(
                _differences(codec.loads(old), codec.loads(new)), key=lambda c: c[:4] != "row."
            ):
                where = place(job.tasks, line)
                raise ConfigError(f"{where}: the task {task_id!r} has changed: {changes[0]}\n{_ELSEWHERE}")
    finally:
        candidates.close()
