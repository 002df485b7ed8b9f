"""Streams the tasks of a job, one row in memory at a time."""

import hashlib
from collections.abc import Iterator
from typing import Any, NamedTuple

from orchestrator import codec
from orchestrator.errors import ConfigError
from orchestrator.tasks.config import TasksConfig
from orchestrator.types import Task


class SourceTask(NamedTuple):
    task: Task
    line: int
    generated_id: bool


def place(config: TasksConfig, line: int) -> str:
    return f"tasks.rows[{line}]" if config.path is None else f"{config.path.name}:{line}"


def read_tasks(config: TasksConfig, *, needs_prompt: bool) -> Iterator[SourceTask]:
    for line, row in _rows(config):
        if isinstance(row, Task):
            yield SourceTask(row, line, False)
            continue
        messages = [{"role": "system", "content": config.system}] if config.system else []
        if config.prompt in row:
            messages.append({"role": "user", "content": row[config.prompt]})
        elif needs_prompt:
            raise ConfigError(f"{place(config, line)}: no column {config.prompt!r}. Set tasks.prompt.")
        generated = config.id not in row
        task = Task(
            id=hashlib.sha256(codec.dumps(row)).hexdigest()[:12] if generated else str(row[config.id]),
            messages=messages,
            answer=row.get(config.answer),
            follow_ups=row.get(config.follow_ups, []),
            reset=row.get(config.reset),
            row=row,
        )
        yield SourceTask(task, line, generated)


def _rows(config: TasksConfig) -> Iterator[tuple[int, Any]]:
    if config.path is None:
        yield from enumerate(config.rows)
        return
    with config.path.open("rb") as file:
        yield from ((line, codec.loads(text)) for line, text in enumerate(file, 1) if text.strip())
