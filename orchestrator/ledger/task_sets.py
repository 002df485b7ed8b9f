"""Reads a task file into one of the ledger's task sets, or checks it against the set. A set never shrinks."""

from collections.abc import Callable, Iterator, Sequence

from orchestrator.config.job import JobConfig, TaskCheck
from orchestrator.errors import ConfigError
from orchestrator.ledger import images, task_files
from orchestrator.ledger.connection import Connection, scalar
from orchestrator.ledger.differences import UNDO_OR_START_ANEW
from orchestrator.ledger.downloads import Downloads
from orchestrator.ledger.incoming import Incoming, NewSet, hash_of
from orchestrator.ledger.provenance import TaskFile
from orchestrator.ledger.task_files import Reading
from orchestrator.tasks.config import TasksConfig
from orchestrator.tasks.rows import Skipped, has_source
from orchestrator.tasks.source import PlacedTask, placed_tasks, read_tasks
from orchestrator.types import Task
from orchestrator.util import codec

_CANNOT_GRADE = "the {} grader cannot grade this task: "


def new_set(db: Connection) -> int:
    no = scalar(db, "SELECT coalesce(max(no), 0) + 1 FROM task_sets")
    db.execute("INSERT INTO task_sets (no) VALUES (?)", (no,))
    return int(no)


def ungradable(task: Task, job: JobConfig) -> str | None:
    for grader in job.all_graders:
        if problem := grader.check_task(task):
            return _CANNOT_GRADE.format(grader.label) + problem
    return None


def fill(
    db: Connection,
    no: int,
    jobs: Sequence[JobConfig],
    abandoned: Callable[[], bool],
    correct: Callable[[str], None],
    tell: Callable[[str], None],
) -> Reading:
    """`jobs` have one `tasks` section, and each must be able to play and grade every task.

    If the set has tasks already, `correct` is called to compare them with the table `incoming`. It gets
    the words that say which files changed.
    """
    job = jobs[0]
    if not job.tasks.given:
        return Reading([])
    fingerprint, files = _fingerprint(jobs)
    stored = scalar(db, "SELECT fingerprint FROM task_sets WHERE no = ?", (no,))
    if fingerprint and fingerprint == stored:
        return Reading(files)
    limit = job.tasks.limit
    known = scalar(db, "SELECT count(*) FROM tasks WHERE task_set = ?", (no,))
    if limit is not None and limit < known:
        problem = f"this run has {known:,} tasks, more than the limit of {limit:,}"
        raise ConfigError(f"{problem}. {UNDO_OR_START_ANEW}")
    skipped = Skipped(allowed=job.tasks.skip_bad_rows)
    staged = known or job.shard or job.tasks.shuffle is not None
    only = () if _stores_images_later(job) else None
    writer = Incoming(db, job.tasks.shuffle, only) if staged else NewSet(db, no)
    writer.write(_checked_tasks(db, no, job.tasks, jobs, abandoned, skipped))
    changes = task_files.changes(db, no, files) if known else ""
    for note in filter(None, [changes, *task_files.skipped_notes(skipped)]):
        tell(note)
    if known:
        correct(changes)
    if staged:
        _add_new_tasks(db, no, job, known)
        db.execute("DROP TABLE incoming")
    if _stores_images_later(job):
        _store_images(db, no, job, abandoned)
    values = fingerprint, writer.longest, no
    db.execute("UPDATE task_sets SET fingerprint = ?, largest = ? WHERE no = ?", values)
    return Reading(files, task_files.skipped_rows(skipped))


def read_again(db: Connection, no: int, job: JobConfig, correct: Callable[[], bool]) -> list[TaskFile] | None:
    """For a regrade, which adds no task. Returns the files if `correct` found that the set matches them."""
    fingerprint, files = _fingerprint([job])
    if fingerprint and fingerprint == scalar(db, "SELECT fingerprint FROM task_sets WHERE no = ?", (no,)):
        return files
    known = scalar(db, "SELECT count(*) FROM tasks WHERE task_set = ?", (no,))
    outgrown = job.tasks.limit is not None and job.tasks.limit < known  # by `run --limit`
    # With rows skipped for their answers, the limit counted others than it would here.
    config = (
        job.tasks.model_copy(update={"limit": None}) if outgrown or job.tasks.skip_bad_rows else job.tasks
    )
    tasks = _checked_tasks(db, no, config, (), lambda: False, Skipped(allowed=config.skip_bad_rows))
    Incoming(db, config.shuffle, only=()).write(tasks)
    matches = correct()
    db.execute("DROP TABLE incoming")
    return files if matches else None


def _fingerprint(jobs: Sequence[JobConfig]) -> tuple[str | None, list[TaskFile]]:
    return task_files.fingerprint(jobs[0].tasks, b"".join(sorted(set(map(_checks, jobs)))))


def _checks(job: JobConfig) -> bytes:
    parts = [part.type for part in (job.policy, *job.feedback)]
    replayed = [job.policy.identity(), job.chosen_samples] if job.policy.is_free else None
    return codec.dumps([job.environment.needs_prompt, job.grading_identity(), parts, replayed])


def _checked_tasks(
    db: Connection,
    no: int,
    config: TasksConfig,
    jobs: Sequence[JobConfig],
    abandoned: Callable[[], bool],
    skipped: Skipped,
) -> Iterator[PlacedTask]:
    """The tasks that every job can play and grade, as they are to be stored. There is at least one."""
    checks = [check for job in {_checks(job): job for job in jobs}.values() for check in _task_checks(job)]
    needs_prompt = any(job.environment.needs_prompt for job in jobs)
    count, enough = 0, config.limit if config.shuffle is None else None
    stores_images = bool(jobs) and not _stores_images_later(jobs[0])
    downloads = Downloads(db, lambda sha256: stores_images and not images.is_planned(db, sha256))
    first_stored = scalar(db, "SELECT body FROM tasks WHERE task_set = ? ORDER BY no LIMIT 1", (no,))
    for placed in placed_tasks(config, needs_prompt=needs_prompt, skipped=skipped, downloads=downloads):
        task, line, _, source = placed
        # A single file's rows gain it last, so that their ids and prompts do not depend on the file's name.
        if source.name and not has_source(tuple(task.row)):
            if first_stored is None:
                task.row["source"] = source.name
            else:
                _add_stored_source(db, no, task, source.name, first_stored)
        for preface, check in checks:
            if problem := check(task):
                skipped.add(source.place(line), preface + problem)
                break
        else:
            yield placed
            if (count := count + 1) == enough:
                break
        if abandoned():
            raise InterruptedError
    if not count:
        raise skipped.nothing_left()


def _add_stored_source(db: Connection, no: int, task: Task, name: str, first_stored: str) -> None:
    """A stored task keeps its own, though the file may have been renamed. A run of format 1 has none."""
    own = scalar(db, "SELECT body FROM tasks WHERE task_set = ? AND id = ?", (no, task.id))
    row = codec.loads(own or first_stored).get("row", {})
    if has_source(tuple(row)):
        task.row["source"] = row.get("source", name) if own else name


def _task_checks(job: JobConfig) -> list[tuple[str, TaskCheck]]:
    """Each with the words that go before its finding."""
    graded = [(_CANNOT_GRADE.format(grader.label), grader.check_task) for grader in job.all_graders]
    return graded + [("", check) for check in job.task_checks()]


def _stores_images_later(job: JobConfig) -> bool:
    """A shard or a random sample plays few of the tasks that it reads, and knows which only at the end."""
    tasks = job.tasks
    is_part = job.shard or (tasks.limit and tasks.shuffle is not None)
    return bool(is_part and tasks.images and tasks.rows is None)  # rows may be a generator


def _store_images(db: Connection, no: int, job: JobConfig, abandoned: Callable[[], bool]) -> None:
    if not (wanted := images.missing(db, no)):
        return
    skipped = Skipped(allowed=job.tasks.skip_bad_rows)
    for found in read_tasks(
        job.tasks,
        needs_prompt=job.environment.needs_prompt,
        skipped=skipped,
        downloads=Downloads(db, wanted.__contains__),
    ):
        images.store(db, codec.dumps(found.task).decode(), only=wanted)
        if abandoned():
            raise InterruptedError
    if images.missing(db, no):
        raise ConfigError(
            "a picture of tasks.images has changed since this run first read it. "
            "Run again, and if that does not help, choose another --out."
        )


def _add_new_tasks(db: Connection, no: int, job: JobConfig, known: int) -> None:
    limit = job.tasks.limit
    order = "no" if job.tasks.shuffle is None else "rank, no"
    new = "id NOT IN (SELECT id FROM tasks WHERE task_set = :set)" if known else "true"
    if job.shard is None:
        chosen, room = new, -1 if limit is None else limit - known
    else:
        # The limit is the whole job's. Going by id keeps a task in its shard when rows are added.
        part, parts = job.shard
        db.create_function("in_shard", 1, lambda name: int.from_bytes(hash_of(name)) % parts == part)
        chosen, room = "true", limit or -1
    wanted = f"no IN (SELECT no FROM incoming WHERE {chosen} ORDER BY {order} LIMIT :room)"
    db.execute(
        f"""INSERT INTO tasks (task_set, id, context, body) SELECT :set, id, context, body FROM incoming
            WHERE {new} AND {"true" if limit is None else wanted}
              AND {"in_shard(id)" if job.shard else "true"}
            ORDER BY {order}""",
        {"set": no, "room": room},
    )
