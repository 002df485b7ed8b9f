"""Opens a run directory: one writer at a time, any number of readers, and a journal that suits the disk."""

import fcntl
import re
import sqlite3
import time
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import Any

from orchestrator.errors import ConfigError
from orchestrator.ledger.connection import Connection, Damaged, LedgerError, check_sqlite, explained, scalar
from orchestrator.ledger.lock import LOCK, WriterLock, inode
from orchestrator.ledger.migration import FORMAT, migrate

LEDGER = "ledger.sqlite"
_APPLICATION_ID = 0x524F4C4C
# SQLite makes several system calls for each page. Still larger pages would leave much of the file unused.
_PAGE_BYTES = 2**13
_PLANNING_CACHE_KIB = 12 * 2**10
# WAL needs memory that is shared between all who open the file, which these cannot give across hosts.
_NETWORKED = re.compile(
    r"nfs|lustre|cifs|smb|gpfs|beegfs|ceph|gluster|panfs|weka|afs|9p|virtiofs|fuse(\.|$)|webdav"
)


class NotPlannedYet(ConfigError):
    """The run was stopped, or is still busy, before it had read its tasks."""


def filesystem_of(path: Path) -> str:
    import psutil

    real = path.resolve()
    mounts = [mount for mount in psutil.disk_partitions(all=True) if real.is_relative_to(mount.mountpoint)]
    # Of two mounts on one point, the later hides the earlier.
    return str(max(reversed(mounts), key=lambda mount: len(mount.mountpoint)).fstype) if mounts else ""


def journal_mode(filesystem: str) -> str:
    return "TRUNCATE" if _NETWORKED.match(filesystem) else "WAL"


class RunDirectory(ExitStack):
    """A run directory, locked and open for writing. SQLite would go on writing to files that were deleted
    or moved, so whoever writes for long must call `check` now and then."""

    def __init__(self, folder: Path) -> None:
        super().__init__()
        self._folder = folder
        self._inodes: dict[Path, int] = {}
        self._size = 0

    def open(self) -> Connection:
        check_sqlite()
        with _usable(self._folder):
            self._folder.mkdir(parents=True, exist_ok=True)
            real = self._folder.resolve()  # a plug-in may change the working directory
            self._path = real / LEDGER
            self._lock = self.enter_context(WriterLock(real))
            self._lock.take()
            # Statements that write many rows are large, and seldom the same size twice.
            db = self._db = sqlite3.connect(self._path, timeout=60, isolation_level=None, cached_statements=8)
            self.callback(db.close)
            fresh = _check_format(db, self._folder)
            db.execute(f"PRAGMA page_size = {_PAGE_BYTES}")  # it changes only a file that is still empty
            db.execute(f"PRAGMA journal_mode = {journal_mode(filesystem_of(real))}")
            db.execute("PRAGMA synchronous = FULL")
            db.execute("PRAGMA fullfsync = ON")
            # Debian's SQLite would write zeros over each pruned trajectory, which nearly doubles the writes.
            db.execute("PRAGMA secure_delete = FAST")
            if fresh:
                _create(db)
            migrate(db)
            self.run_id: str = get_meta(db, "run_id")
            own = (real / f"{LEDGER}{suffix}" for suffix in ("", "-wal", "-shm"))
            self._inodes = {path: number for path in own if (number := inode(path)) is not None}
        self.callback(self._leave_one_file)
        return db

    def check(self) -> None:
        """Raises `LedgerError` unless what is committed still reaches this directory, and only from us."""
        if lost := self._lost():
            raise LedgerError(
                f"{self._folder / lost.name} was deleted, moved or replaced while the run was writing to it. "
                "A directory that was moved whole resumes with its new path as --out."
            )
        if not self._inodes:  # not open yet
            return
        with _usable(self._folder):
            self._lock.renew()
            before, self._size = self._size, self._path.stat().st_size
            self._db.execute("PRAGMA shrink_memory")  # or the cache would answer in place of the file
            if self._size < before or get_meta(self._db, "run_id") != self.run_id:
                raise Damaged(self._path, "it was cut short or overwritten during the run")

    def _lost(self) -> Path | None:
        return next((path for path, number in self._inodes.items() if inode(path) != number), None)

    def _leave_one_file(self) -> None:
        # Out of WAL mode the run can be read from any disk, read-only ones too. An open reader prevents it.
        # Leaving deletes the WAL by its name, so if that may be another run's by now, ours is only emptied.
        leave = "wal_checkpoint(TRUNCATE)" if self._lost() else "journal_mode = DELETE"
        with suppress(sqlite3.Error):
            self._db.execute("PRAGMA busy_timeout = 100")
            self._db.execute(f"PRAGMA main.{leave}")


@contextmanager
def writing(folder: Path) -> Iterator[Connection]:
    """The run's one writing connection, for a short change."""
    with RunDirectory(folder) as directory, explained(folder / LEDGER):
        yield directory.open()


@contextmanager
def reading(folder: Path, *, salvage: bool = False) -> Iterator[Connection]:
    """Keep each query short: off WAL, a reader holds up the writer. `salvage` opens a truncated file too."""
    check_sqlite()
    path = existing_ledger(folder)
    # Not mode=ro, which could not roll back the journal of a writer that was killed.
    uri = f"{path.absolute().as_uri()}?mode=rw"
    with explained(path), closing(sqlite3.connect(uri, uri=True, timeout=60, isolation_level=None)) as db:
        db.execute("PRAGMA query_only = ON")
        try:
            db.execute("PRAGMA schema_version")
        except sqlite3.DatabaseError as error:
            if not salvage or error.sqlite_errorcode != sqlite3.SQLITE_CORRUPT:
                raise
            db.execute("PRAGMA writable_schema = ON")  # SQLite then takes the file's length as it is
        if _check_format(db, folder) or not scalar(db, "SELECT 1 FROM variants"):
            raise NotPlannedYet(f"the run in {folder} has not planned its tasks yet")
        yield db


def is_truncated(db: Connection) -> bool:
    """Whether only `salvage` could open it."""
    return bool(scalar(db, "PRAGMA writable_schema"))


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


@contextmanager
def transaction(db: Connection) -> Iterator[None]:
    """`executescript` and `commit` give up the GIL once each, where `execute` would do so four times."""
    assert not db.in_transaction  # the script would commit it
    db.executescript("BEGIN IMMEDIATE")
    try:
        yield
        db.commit()
    finally:
        db.rollback()


@contextmanager
def planning_transaction(db: Connection) -> Iterator[None]:
    """For one that may store millions of tasks, while the model waits for its first call.

    Ids land all over their index, so it gets a larger cache. Copying the log into the ledger's file is left
    to the next commit, or to closing.
    """
    settings = {"cache_size": -_PLANNING_CACHE_KIB, "wal_autocheckpoint": 0}
    with ExitStack() as stack:
        for name, value in settings.items():
            stack.callback(db.execute, f"PRAGMA {name} = {scalar(db, f'PRAGMA {name}')}")
            db.execute(f"PRAGMA {name} = {value}")
        with transaction(db):
            yield


def get_meta(db: Connection, key: str) -> Any:
    return scalar(db, "SELECT value FROM meta WHERE key = ?", (key,))


def set_meta(db: Connection, **values: Any) -> None:
    db.executemany("INSERT OR REPLACE INTO meta VALUES (?, ?)", values.items())


def _check_format(db: Connection, folder: Path) -> bool:
    """Whether the file is still empty."""
    application, version, tables = db.execute(
        "SELECT *, (SELECT count(*) FROM sqlite_master) FROM pragma_application_id, pragma_user_version"
    ).fetchone()
    if tables and application != _APPLICATION_ID:
        raise ConfigError(f"{folder / LEDGER} belongs to another program. Choose another directory.")
    if version > FORMAT:
        advice = "Upgrade rollout-orchestrator."
        raise ConfigError(f"{folder} has format {version}, from a newer release. {advice}")
    return not tables


def _create(db: Connection) -> None:
    db.executescript(
        f"""BEGIN;
        {Path(__file__).with_name("schema.sql").read_text(encoding="utf-8")}
        INSERT INTO meta VALUES ('run_id', '{uuid.uuid4().hex[:16]}'), ('created', {time.time()});
        PRAGMA application_id = {_APPLICATION_ID};
        PRAGMA user_version = 1;
        COMMIT;"""
    )


@contextmanager
def _usable(folder: Path) -> Iterator[None]:
    try:
        with explained(folder / LEDGER):
            yield
    except OSError as error:
        raise LedgerError(f"cannot use {folder} as a run directory: {error.strerror}") from None
