"""Opens a run directory: one writer at a time, any number of readers, and a journal that suits the disk."""

import contextlib
import fcntl
import os
import re
import sqlite3
import time
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from orchestrator.errors import ConfigError

LEDGER = "ledger.sqlite"
LOCK = "writer.lock"
FORMAT = 1
_APPLICATION_ID = 0x524F4C4C
# WAL needs memory that is shared between all who open the file, which these cannot give across hosts.
_NETWORKED = re.compile(
    r"nfs|lustre|cifs|smb|gpfs|beegfs|ceph|gluster|panfs|weka|afs|9p|virtiofs|fuse(\.|$)|webdav"
)


class Unplanned(ConfigError):
    """The run was stopped, or is still busy, before it had read its tasks."""


def filesystem_of(path: Path) -> str:
    import psutil

    real = path.resolve()
    mounts = [mount for mount in psutil.disk_partitions(all=True) if real.is_relative_to(mount.mountpoint)]
    # Of two mounts on one point, the later hides the earlier.
    return str(max(reversed(mounts), key=lambda mount: len(mount.mountpoint)).fstype) if mounts else ""


def journal_mode(filesystem: str) -> str:
    return "TRUNCATE" if _NETWORKED.match(filesystem) else "WAL"


@contextlib.contextmanager
def writing(folder: Path) -> Iterator[sqlite3.Connection]:
    """The run's one writing connection. The kernel frees the lock however the process ends."""
    with contextlib.ExitStack() as stack:
        with _explained(folder):
            folder.mkdir(parents=True, exist_ok=True)
            lock = stack.enter_context((folder / LOCK).open("a+"))
            _take(lock.fileno(), folder)
            # Statements that write many rows are large, and seldom the same size twice.
            db = sqlite3.connect(folder / LEDGER, timeout=60, isolation_level=None, cached_statements=8)
            stack.callback(db.close)
            fresh = _check_format(db, folder)
            db.execute(f"PRAGMA journal_mode = {journal_mode(filesystem_of(folder))}")
            db.execute("PRAGMA synchronous = FULL")
            db.execute("PRAGMA fullfsync = ON")
            if fresh:
                _create(db)
        stack.callback(_leave_one_file, db)
        yield db


@contextlib.contextmanager
def reading(folder: Path) -> Iterator[sqlite3.Connection]:
    """A connection for reading. Keep each query short: off WAL, a reader holds up the writer."""
    path = existing_ledger(folder)
    with _explained(folder):
        # Not mode=ro, which could not roll back the journal of a writer that was killed.
        db = sqlite3.connect(
            f"{path.absolute().as_uri()}?mode=rw", uri=True, timeout=60, isolation_level=None
        )
    with contextlib.closing(db):
        with _explained(folder):
            db.execute("PRAGMA query_only = ON")
            if _check_format(db, folder) or not db.execute("SELECT 1 FROM variants").fetchone():
                raise Unplanned(f"the run in {folder} has not planned its tasks yet")
        try:
            yield db
        except sqlite3.DatabaseError as error:
            raise ConfigError(f"cannot read {path}: {error}") from None


def existing_ledger(folder: Path) -> Path:
    if not (folder / LEDGER).is_file():
        raise ConfigError(f"{folder} is not a run directory: it has no {LEDGER}. Give the --out of a run.")
    return folder / LEDGER


def is_live(folder: Path) -> bool:
    try:
        with (folder / LOCK).open() as lock:
            fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


@contextlib.contextmanager
def transaction(db: sqlite3.Connection) -> Iterator[None]:
    db.execute("BEGIN IMMEDIATE")
    try:
        yield
        db.execute("COMMIT")
    finally:
        if db.in_transaction:
            db.execute("ROLLBACK")


def get_meta(db: sqlite3.Connection, key: str) -> Any:
    return (db.execute("SELECT value FROM meta WHERE key = ?", (key,)).fetchone() or (None,))[0]


def set_meta(db: sqlite3.Connection, **values: Any) -> None:
    db.executemany("INSERT OR REPLACE INTO meta VALUES (?, ?)", values.items())


def _take(lock: int, folder: Path) -> None:
    for _ in range(10):  # a reader that asks whether the run is live holds the lock for an instant
        with contextlib.suppress(BlockingIOError):
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            os.ftruncate(lock, 0)
            os.write(lock, f"process {os.getpid()} on {os.uname().nodename}".encode())
            return
        time.sleep(0.05)
    holder = os.pread(lock, 200, 0).decode(errors="replace") or "another process"
    raise ConfigError(f"{folder} is in use by {holder}. Wait for it or stop it, or choose another --out.")


def _check_format(db: sqlite3.Connection, folder: Path) -> bool:
    """Whether the file is still empty."""
    application, version, tables = db.execute(
        "SELECT *, (SELECT count(*) FROM sqlite_master) FROM pragma_application_id, pragma_user_version"
    ).fetchone()
    if tables and application != _APPLICATION_ID:
        raise ConfigError(f"{folder / LEDGER} belongs to another program. Choose another directory.")
    if version > FORMAT:
        raise ConfigError(
            f"{folder} has format {version}, from a newer release. Upgrade rollout-orchestrator."
        )
    return not tables


def _create(db: sqlite3.Connection) -> None:
    db.executescript(
        f"""BEGIN;
        {Path(__file__).with_name("schema.sql").read_text(encoding="utf-8")}
        INSERT INTO meta VALUES ('run_id', '{uuid.uuid4().hex[:16]}'), ('created', {time.time()});
        PRAGMA application_id = {_APPLICATION_ID};
        PRAGMA user_version = {FORMAT};
        COMMIT;"""
    )


def _leave_one_file(db: sqlite3.Connection) -> None:
    # Out of WAL mode the run can be read from any disk, read-only ones too. An open reader prevents it.
    with contextlib.suppress(sqlite3.Error):
        db.execute("PRAGMA busy_timeout = 100")
        db.execute("PRAGMA main.journal_mode = DELETE")


@contextlib.contextmanager
def _explained(folder: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, sqlite3.Error) as error:
        reason = error.strerror if isinstance(error, OSError) else error
        raise ConfigError(f"cannot use {folder} as a run directory: {reason}") from None
