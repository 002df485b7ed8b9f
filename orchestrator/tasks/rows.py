"""Joins the rows of a job's sources into one stream, and checks that they have the columns that it needs."""

from collections.abc import Iterator
from functools import lru_cache
from itertools import chain
from typing import Any

from orchestrator.errors import ConfigError
from orchestrator.tasks.columns import fold, locate, missing, named_columns, paths_in
from orchestrator.tasks.config import TasksConfig
from orchestrator.tasks.row_map import apply_map, load_map
from orchestrator.tasks.sources import Rows, RowSource, sources_of
from orchestrator.tasks.values import BadInput, BadSetting

LOOK_AHEAD_ROWS = 1000
"""A column that the job names must be in one of this many first rows."""
MAX_LISTED = 10_000

PlacedRows = Iterator[tuple[RowSource, int, Any]]


class Skipped:
    """Takes each bad row. It raises the row's error, unless the job lets bad rows be skipped."""

    def __init__(self, *, allowed: bool) -> None:
        self._allowed = allowed
        self.count = 0
        self.listed: list[tuple[str, str]] = []
        """The place and the problem of the first ones."""

    def add(self, place: str, problem: BadInput | str) -> None:
        if not self._allowed or isinstance(problem, BadSetting):
            raise ConfigError(f"{place}: {problem}") from getattr(problem, "__cause__", None)
        self.count += 1
        if len(self.listed) < MAX_LISTED:
            self.listed.append((place, str(problem)))

    def nothing_left(self) -> ConfigError:
        if not self.listed:
            return ConfigError("tasks.map dropped every row. Have it return the rows to keep.")
        return ConfigError("{}: {}\nEvery row was skipped, so there are no tasks.".format(*self.listed[0]))


def read_rows(config: TasksConfig, skipped: Skipped, key: str = "tasks") -> PlacedRows:
    """Each row with its source and its number there. `key` is what errors call the section."""
    rows = _joined(config, skipped, key)
    return chain(_first_rows(rows, config), rows)


def _joined(config: TasksConfig, skipped: Skipped, key: str) -> PlacedRows:
    first: _Columns | None = None
    function = None if config.map is None else load_map(config.map)
    for source in sources_of(config, key):
        columns = _Columns(source)
        try:
            rows = _read(source, config)
            for line, row in apply_map(function, rows, submitted=config.submitted) if function else rows:
                if isinstance(row, BadInput):
                    skipped.add(source.place(line), row)
                    continue
                if source.one_of_several and type(row) is dict:
                    columns.add(row, line)
                elif function and type(row) is dict and row.get("source") == source.name:
                    del row["source"]  # the ids of a single file do not depend on its name
                yield source, line, row
        except BadInput as error:
            where = source.label if error.line is None else source.place(error.line)
            raise ConfigError(f"{where}: {error}") from error.__cause__
        if columns.seen:
            first = first or columns
            columns.compare(first, key)


def _read(source: RowSource, config: TasksConfig) -> Rows:
    rows = source.rows()
    if (first := next(rows, None)) is None:
        hint = " A generator can be read only once." if config.rows is not None else ""
        raise BadInput(f"there are no tasks. Add at least one row.{hint}")
    rows = chain([first], rows)
    return _with_source(rows, source.name) if source.one_of_several or (config.map and source.name) else rows


def _with_source(rows: Rows, name: str) -> Rows:
    for line, row in rows:
        if type(row) is dict and not has_source(tuple(row)):
            row["source"] = name
        yield line, row


@lru_cache(maxsize=256)
def has_source(columns: tuple[str, ...]) -> bool:
    return "source" in map(fold, columns)


class _Columns:
    """The columns that any row of one source has."""

    def __init__(self, source: RowSource) -> None:
        self._source = source
        self._last: tuple[str, ...] | None = None
        self.seen: dict[str, tuple[str, int]] = {}

    def add(self, row: dict[str, Any], line: int) -> None:
        if (names := tuple(row)) != self._last:
            self._last = names
            for name in names:
                self.seen.setdefault(fold(name), (name, line))
        if "source" not in row and not has_source(names):  # `map` made a new row
            row["source"] = self._source.name

    def compare(self, first: "_Columns", key: str) -> None:
        for has, lacks in ((self, first), (first, self)):
            if extra := [found for folded, found in has.seen.items() if folded not in lacks.seen]:
                name, line = extra[0]
                top = min(line for _, line in lacks.seen.values())
                raise ConfigError(
                    f"{lacks._source.place(top)}: this file has no column {name!r}, but "
                    f"{has._source.place(line)} has. The files of {key}.path need the same columns: leave "
                    f"one out, or make them alike with {key}.map."
                )


def _first_rows(rows: PlacedRows, config: TasksConfig) -> PlacedRows:
    """Hold rows back until each named column was seen, so that a caller who stops early hears of a typo."""
    unseen = named_columns(config)
    held = []
    for source, line, row in rows:
        held.append((source, line, row))
        if not isinstance(row, dict):
            return iter(held)
        try:
            unseen = [
                (key, name) for key, name in unseen if not ((at := locate(name, row)) and at.is_in(row))
            ]
        except BadInput as error:
            raise ConfigError(f"{source.place(line)}: {error}") from None
        if not unseen or len(held) == LOOK_AHEAD_ROWS:
            break
    if unseen and held:
        (key, name), (source, line, _) = unseen[0], held[0]
        columns = dict.fromkeys(
            column for *_, row in held for column in (paths_in(row) if "." in name else row)
        )
        raise ConfigError(f"{source.place(line)}: {missing(name, columns, key)}")
    return iter(held)
