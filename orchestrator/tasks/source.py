"""Streams the tasks of a job in file order, with memory that does not grow with the file.

Every problem is a `ConfigError` that gives the place, the cause and the fix. Duplicate ids, `limit` and
`shuffle` need the whole set, and are left to the caller.
"""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain
from typing import Any, NamedTuple

from orchestrator.errors import ConfigError, describe
from orchestrator.tasks.columns import configured_columns, find, missing
from orchestrator.tasks.config import TasksConfig
from orchestrator.tasks.csv_rows import read_csv
from orchestrator.tasks.formats import format_of
from orchestrator.tasks.json_rows import read_json
from orchestrator.tasks.mapping import Mapper
from orchestrator.tasks.parquet_rows import read_parquet
from orchestrator.tasks.values import BadInput, plain
from orchestrator.types import Task

LOOK_AHEAD_ROWS = 1000
"""A column that the job names must be in one of this many first rows."""

_Rows = Iterator[tuple[int, Any]]


class SourceTask(NamedTuple):
    task: Task
    line: int
    """Where the row starts; `place` puts it into words."""
    generated_id: bool


def read_tasks(config: TasksConfig, *, needs_prompt: bool) -> Iterator[SourceTask]:
    try:
        kind = format_of(config.path, config) if config.path else None
        mapper = Mapper(config, needs_prompt=needs_prompt, text_cells=kind in ("csv", "tsv"))
        rows = _rows(config, kind)
        for line, row in chain(_first_rows(rows, config), rows):
            try:
                task, generated = mapper.from_task(row) if isinstance(row, Task) else mapper.from_row(row)
            except BadInput as error:
                raise BadInput(str(error), line) from None
            yield SourceTask(task, line, generated)
    except BadInput as error:
        where = (config.path or "tasks.rows") if error.line is None else place(config, error.line)
        raise ConfigError(f"{where}: {error}") from error.__cause__
    except OSError as error:
        raise ConfigError(
            f"{config.path}: {error.strerror or error}. Check tasks.path, which is relative to the job file."
        ) from None


def place(config: TasksConfig, line: int) -> str:
    """Such as `tasks.jsonl:12`, `tasks.parquet, row 12` or `tasks.rows[12]`. Only the last counts from 0."""
    if config.path is None:
        return f"tasks.rows[{line}]"
    is_parquet = (config.format or config.path.suffix.lower()[1:]) == "parquet"
    with suppress(BadInput, OSError):
        is_parquet = format_of(config.path, config) == "parquet"
    return f"{config.path.name}, row {line}" if is_parquet else f"{config.path.name}:{line}"


def _rows(config: TasksConfig, kind: str | None) -> _Rows:
    if config.path is None:
        return _copied(_given(config.rows))
    if kind == "parquet":
        return _copied(read_parquet(config.path))
    if kind in ("csv", "tsv"):
        return read_csv(config.path, config, tabs=kind == "tsv")
    return read_json(config.path, config, one_a_line=kind == "jsonl")


def _given(rows: Iterable[Any]) -> _Rows:
    index = 0
    try:
        for row in rows:
            yield index, row
            index += 1
    except Exception as error:
        raise BadInput(f"getting this row raised {describe(error)}", index) from error


def _copied(rows: _Rows) -> _Rows:
    for line, row in rows:
        try:
            yield line, row if isinstance(row, Task) else plain(row)
        except BadInput as error:
            raise BadInput(str(error), line) from None


def _first_rows(rows: _Rows, config: TasksConfig) -> _Rows:
    """Hold rows back until each named column was seen, so that a caller who stops early hears of a typo."""
    unseen = {key: name for key, name in configured_columns(config).items() if key in config.model_fields_set}
    held = []
    for line, row in rows:
        held.append((line, row))
        if not isinstance(row, dict):
            return iter(held)
        try:
            unseen = {key: name for key, name in unseen.items() if find(name, row) is None}
        except BadInput as error:
            raise BadInput(str(error), line) from None
        if not unseen or len(held) == LOOK_AHEAD_ROWS:
            break
    if not held:
        hint = "" if config.path else " A generator can be read only once."
        raise BadInput(f"there are no tasks. Add at least one row.{hint}")
    if unseen:
        key, name = next(iter(unseen.items()))
        columns = dict.fromkeys(column for _, row in held for column in row)
        raise BadInput(missing(name, columns, key), held[0][0])
    return iter(held)
