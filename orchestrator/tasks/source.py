"""Streams the tasks of a job in the order of its sources, with memory that does not grow with them.

Every problem is a `ConfigError` that gives the place, the cause and the fix. Duplicate ids, `limit` and
`shuffle` need the whole set, and are left to the caller.
"""

from collections.abc import Iterator
from typing import NamedTuple

from orchestrator.tasks.choices import Choices
from orchestrator.tasks.config import TasksConfig
from orchestrator.tasks.images.columns import Downloads
from orchestrator.tasks.mapping import Mapper
from orchestrator.tasks.rows import LOOK_AHEAD_ROWS, Skipped, read_rows
from orchestrator.tasks.sources import RowSource
from orchestrator.tasks.values import BadInput
from orchestrator.types import Task

PlacedTask = tuple[Task, int, bool, RowSource]
"""The fields of a `SourceTask`, which takes ten times as long to make."""


class SourceTask(NamedTuple):
    task: Task
    line: int
    generated_id: bool
    source: RowSource

    @property
    def place(self) -> str:
        """Such as `tasks.jsonl:12`, `tasks.parquet, row 12` or `tasks.rows[12]`."""
        return self.source.place(self.line)


def read_tasks(
    config: TasksConfig,
    *,
    needs_prompt: bool,
    skipped: Skipped | None = None,
    downloads: Downloads | None = None,
) -> Iterator[SourceTask]:
    """Bad rows go to `skipped`. Without it each is an error, as it must be for rows that a caller submits."""
    skipped = skipped or Skipped(allowed=False)
    for placed in placed_tasks(config, needs_prompt=needs_prompt, skipped=skipped, downloads=downloads):
        yield SourceTask(*placed)


def placed_tasks(
    config: TasksConfig, *, needs_prompt: bool, skipped: Skipped, downloads: Downloads | None = None
) -> Iterator[PlacedTask]:
    examples = None
    if config.shown_examples:
        from orchestrator.tasks.examples import Examples

        examples = Examples(config, config.shown_examples, skipped, downloads).pick
    mapper = Mapper(config, needs_prompt=needs_prompt, examples=examples, downloads=downloads)
    tasks = _mapped(config, mapper, skipped)
    return _with_clear_indexes(tasks, mapper.choices) if mapper.choices else tasks


def _mapped(config: TasksConfig, mapper: Mapper, skipped: Skipped) -> Iterator[PlacedTask]:
    task = None
    rows = read_rows(config, skipped)
    for source, line, row in mapper.images.downloading_ahead(rows) if mapper.images else rows:
        try:
            task, generated = mapper.from_task(row) if isinstance(row, Task) else mapper.from_row(row, source)
        except BadInput as error:
            skipped.add(source.place(line), error)
        else:
            yield task, line, generated, source
    if task is None:
        raise skipped.nothing_left()


def _with_clear_indexes(tasks: Iterator[PlacedTask], choices: Choices) -> Iterator[PlacedTask]:
    """Holds tasks back until their indexes are known to count from 0, since a caller may stop early."""
    for first in tasks:
        held = [first]
        while choices.waits_for_a_zero and len(held) < LOOK_AHEAD_ROWS and (more := next(tasks, None)):
            held.append(more)
        choices.check_indexes(SourceTask(*first).place)
        yield from held
