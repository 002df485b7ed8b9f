"""Matches a job's names to a row's columns. An exact match wins; otherwise case and spacing are ignored."""

import difflib
import re
import unicodedata
from collections.abc import Collection, Iterator
from contextlib import suppress
from typing import Any

import msgspec

from orchestrator.tasks.config import TasksConfig
from orchestrator.tasks.values import BadInput, Row, plain

KEYS = ("id", "prompt", "answer", "messages", "follow_ups", "reset")
# What public data sets call these columns. Only ever suggested: a guess could measure the wrong thing.
_ALSO_CALLED = {
    "id": ("task_id", "uid", "idx", "key"),
    "prompt": ("question", "problem", "instruction", "query", "input", "text"),
    "answer": ("solution", "target", "ground_truth", "label", "output"),
    "messages": ("conversation", "conversations", "chat"),
}
_LISTED = 20
_ABSENT = object()


class Located(msgspec.Struct, frozen=True):
    """Where a row keeps a value: in a column, and for a dotted name under some keys inside it."""

    name: str
    column: str
    inner: tuple[str, ...] = ()

    def of(self, row: Row) -> Any:
        """The value, or None if the row has none."""
        if not self.inner:
            return row[self.column]
        value = _inside(row[self.column], self.inner)
        return None if value is _ABSENT else value

    def is_in(self, row: Row) -> bool:
        return _inside(row[self.column], self.inner) is not _ABSENT


def fold(name: str) -> str:
    """The same for " Follow Ups" and "follow_ups"."""
    return re.sub(r"[\s_-]+", "_", unicodedata.normalize("NFKC", name).strip().casefold())


def configured_columns(config: TasksConfig) -> dict[str, str]:
    """The column for each config key that is not switched off."""
    return {key: name for key in KEYS if (name := getattr(config, key)) is not None}


def named_columns(config: TasksConfig) -> list[tuple[str, str]]:
    """The keys that the job itself sets, each with a column that must exist."""
    named = [
        (key, name) for key, name in configured_columns(config).items() if key in config.model_fields_set
    ]
    named += [("images", name) for name in config.images]
    return named + [("choices", name) for name in config.choices]


def content_columns(config: TasksConfig) -> set[str]:
    """The folded names that say what a task is, by which a row or a header can be recognised."""
    names = {config.prompt, config.messages, config.reset}
    if config.template is not None:
        from orchestrator.tasks.template import Template

        names |= Template(config.template, "tasks.template").variables
    return {fold(part) for name in names if name for part in (name, name.partition(".")[0])}


def find(name: str | None, columns: Collection[str]) -> str | None:
    if name is None or name in columns:
        return name
    wanted = fold(name)
    found = [column for column in columns if fold(column) == wanted]
    if len(found) > 1:
        raise BadInput(f"the columns {found[0]!r} and {found[1]!r} could both be {name!r}. Rename one.")
    return found[0] if found else None


def locate(name: str | None, columns: Collection[str]) -> Located | None:
    """Like `find`, but dots reach into objects and lists. A column whose own name has the dots wins."""
    parts = name.split(".") if name else []
    for size in range(len(parts), 0, -1):
        if (column := find(".".join(parts[:size]), columns)) is not None:
            return Located(".".join([column, *parts[size:]]), column, tuple(parts[size:]))
    return None


def paths_in(row: Row, depth: int = 3) -> Iterator[str]:
    """The dotted names that the row has, to suggest."""
    for name, value in row.items():
        if isinstance(value, dict) and value and depth > 1:
            yield from (f"{name}.{path}" for path in paths_in(value, depth - 1))
        else:
            yield name


def _inside(value: Any, keys: tuple[str, ...]) -> Any:
    for position, key in enumerate(keys):
        if isinstance(value, str):  # a cell of a CSV file holds JSON as text
            with suppress(msgspec.DecodeError, ValueError, RecursionError):
                value = plain(msgspec.json.decode(value))
        if isinstance(value, dict) and (found := find(key, value)) is not None:
            value = value[found]
        elif isinstance(value, list) and key.isdecimal():
            value = value[int(key)] if int(key) < len(value) else _ABSENT
        elif isinstance(value, list):
            items = [_inside(item, keys[position:]) for item in value]
            return _ABSENT if _ABSENT in items else items
        else:
            return _ABSENT
    return value


def missing(name: str, columns: Collection[str], key: str) -> str:
    """Says that a column is not there, which are, and what to write for `tasks.<key>`."""
    listed = ", ".join(repr(column[:40]) for column in list(columns)[:_LISTED]) or "none"
    text = f"there is no column {name!r}. Columns found: {listed}{', ...' * (len(columns) > _LISTED)}."
    folded = {fold(column): column for column in columns}
    near = difflib.get_close_matches(fold(name), folded, n=1, cutoff=0.7)
    near += [other for other in _ALSO_CALLED.get(key, ()) if other in folded]
    if near:
        text += f" Did you mean {folded[near[0]]!r}?"
    if key.endswith(("template", "system", "reply")):
        return f"{text} Correct tasks.{key}, or write {{{{ {name} | default('') }}}} if it is optional."
    return f"{text} Set tasks.{key} to the column's name."
