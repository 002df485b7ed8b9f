"""Stores the tasks just read, many to a statement, and keeps their ids distinct."""

import hashlib
import itertools
import sqlite3
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Iterator
from typing import Any

from msgspec import Struct

from orchestrator.errors import ConfigError
from orchestrator.ledger import images
from orchestrator.ledger.connection import Connection, json_list, scalar
from orchestrator.tasks.source import PlacedTask
from orchestrator.tasks.sources import RowSource
from orchestrator.util import codec

_MOST_ROWS = 160  # an old SQLite takes 999 values in a statement
_MOST_CHARS = 2**20


class _Encoded(Struct, gc=False):
    id: str
    context: str | None
    body: str
    line: int
    generated_id: bool


class TaskWriter(ABC):
    """Of the tasks' pictures, `only` those are stored, or else all."""

    def __init__(self, db: Connection, only: Collection[str] | None, table: str, **shared: int) -> None:
        """`shared` are the values that all its rows have."""
        self._db, self._only, self._table, self._shared = db, only, table, shared
        own = " AND ".join(f"{column} = {value}" for column, value in shared.items())
        self._own = f"(SELECT * FROM {table} WHERE {own or 1})"
        self.longest = 0
        """The length of the longest task, or 0 while there is none."""

    def write(self, tasks: Iterable[PlacedTask]) -> None:
        for source, held in self._encoded(tasks):
            self._store(source, held)

    def _columns(self, source: RowSource, held: list[_Encoded]) -> dict[str, list[Any]]:
        columns: dict[str, list[Any]] = {"id": [own.id for own in held], "body": [own.body for own in held]}
        # sqlite3 binds None and booleans several times as slowly as text and numbers.
        if any(contexts := [own.context for own in held]):
            columns["context"] = contexts
        return columns

    @abstractmethod
    def _place_of(self, task_id: str) -> str:
        """Where a stored task was read."""

    def _encoded(self, tasks: Iterable[PlacedTask]) -> Iterator[tuple[RowSource, list[_Encoded]]]:
        """As many at a time as suit one statement, all of one source."""
        held: list[_Encoded] = []
        chars, last = 0, None
        try:
            for task, line, generated, source in tasks:
                if last and (source is not last or len(held) == _MOST_ROWS or chars > _MOST_CHARS):
                    yield last, held
                    held, chars = [], 0
                body = codec.dumps(task).decode()
                if "data:image/" in body:
                    body = images.store(self._db, body, only=self._only)
                context = codec.dumps(task.context).decode() if task.context else None
                held.append(_Encoded(task.id, context, body, line, generated))
                chars, last = chars + len(body), source
        except ConfigError:
            if last:
                yield last, held  # an id that was repeated in an earlier row is named first
            raise
        if last:
            yield last, held

    def _store(self, source: RowSource, held: list[_Encoded]) -> None:
        for task in held[self._insert(source, held) :]:
            while not self._insert(source, [task]):
                self._number_copy(source, task)
        self.longest = max(self.longest, *[len(task.body) for task in held])

    def _insert(self, source: RowSource, held: list[_Encoded]) -> int:
        """Up to the first whose id is taken. Returns how many that is."""
        columns, before = self._columns(source, held), self._db.total_changes
        names = ", ".join([*self._shared, *columns])
        row = f"({', '.join([*map(str, self._shared.values()), *'?' * len(columns)])})"
        # With FAIL, SQLite keeps no journal from which to undo the statement.
        statement = f"INSERT OR FAIL INTO {self._table} ({names}) VALUES {', '.join([row] * len(held))}"
        try:
            self._db.execute(statement, [*itertools.chain.from_iterable(zip(*columns.values(), strict=True))])
        except sqlite3.IntegrityError:
            return self._db.total_changes - before
        return len(held)

    def _number_copy(self, source: RowSource, task: _Encoded) -> None:
        """Identical rows without ids are separate tasks: ID, ID-00000002 and so on."""
        if not task.generated_id:
            raise ConfigError(
                f"{source.place(task.line)}: the id {task.id!r} is also at {self._place_of(task.id)}. "
                "Make the ids distinct, or set tasks.id to null to have them generated."
            ) from None
        query = f"SELECT max(id) FROM {self._own} WHERE id > ?1 || '-' AND id < ?1 || '.'"
        last = scalar(self._db, query, (task.id,))
        suffix = last.rpartition("-")[2] if last else "1"
        task.id = f"{task.id}-{int(suffix) + 1:08}" if suffix.isdecimal() else f"{last}-"
        task.body = codec.dumps(codec.loads(task.body) | {"id": task.id}).decode()


class Incoming(TaskWriter):
    """Fills the table `incoming`, where tasks wait to be compared with a set, shuffled or picked from."""

    def __init__(self, db: Connection, shuffle: int | None, only: Collection[str] | None) -> None:
        super().__init__(db, only, "incoming")
        # In the ledger's own file, since the temporary folder of a cluster node is often tiny or in memory.
        db.execute(
            """CREATE TABLE incoming (
               no INTEGER PRIMARY KEY, id TEXT NOT NULL UNIQUE, generated, place, rank, context, body)"""
        )
        self._shuffle = shuffle

    def _columns(self, source: RowSource, held: list[_Encoded]) -> dict[str, list[Any]]:
        columns = super()._columns(source, held)
        columns["generated"] = [int(own.generated_id) for own in held]
        columns["place"] = [source.place(own.line) for own in held]
        if self._shuffle is not None:
            # Ranking by a hash of the id keeps a seed's order when rows are added or moved.
            columns["rank"] = [hash_of(f"{self._shuffle}:{own.id}") for own in held]
        return columns

    def _place_of(self, task_id: str) -> str:
        return str(scalar(self._db, "SELECT place FROM incoming WHERE id = ?", (task_id,)))


class NewSet(TaskWriter):
    """Fills an empty task set in the order of reading."""

    def __init__(self, db: Connection, no: int) -> None:
        super().__init__(db, None, "tasks", task_set=no)
        self._sources: list[RowSource] = []
        self._count = 0

    def write(self, tasks: Iterable[PlacedTask]) -> None:
        # One row has the lines of many tasks, from the set's `first` on. Only an error reads them.
        self._db.execute("CREATE TABLE task_lines (first INTEGER PRIMARY KEY, source, lines)")
        super().write(tasks)
        self._db.execute("DROP TABLE task_lines")

    def _store(self, source: RowSource, held: list[_Encoded]) -> None:
        if source not in self._sources[-1:]:
            self._sources.append(source)
        noted = self._count, len(self._sources) - 1, json_list([task.line for task in held])
        self._db.execute("INSERT INTO task_lines VALUES (?, ?, ?)", noted)
        self._count += len(held)
        super()._store(source, held)

    def _place_of(self, task_id: str) -> str:
        query = f"SELECT count(*) FROM {self._own} WHERE no < (SELECT no FROM {self._own} WHERE id = ?)"
        index = scalar(self._db, query, (task_id,))
        query = "SELECT first, source, lines FROM task_lines WHERE first <= ? ORDER BY first DESC LIMIT 1"
        first, source, lines = self._db.execute(query, (index,)).fetchone()
        return self._sources[int(source)].place(codec.loads(lines)[index - first])


def hash_of(text: str) -> bytes:
    return hashlib.blake2b(text.encode(), digest_size=8).digest()
