"""Walks a ledger's tasks and outcomes a page at a time. Short queries never hold up a live run."""

import itertools
import operator
from collections.abc import Iterator
from typing import NamedTuple

from orchestrator.ledger.connection import AMONG, Connection, json_list, scalar, select
from orchestrator.ledger.records import FINAL, Key

_VARIANT = operator.itemgetter(0)
_PAGE_ROWS = 4000
# A page that fits the processor's cache is a third quicker, but each variant needs enough rows of its own.
_VARIANT_ROWS = 300
_PAGE_BYTES = 8 * 2**20
TaskRow = tuple[int, str, int, str | None]
"""Number, id, first sample, and the body if it was asked for."""
TaskTotal = tuple[int, float, float, float, int, int, int]
"""Number; the sum, least and greatest of its rewards; and its rollouts scored, failed and finished."""


class Scored(NamedTuple):
    """A variant's scored rollouts in the order of their tasks, by column, so that built-ins can loop."""

    variant: tuple[int, ...]
    task: tuple[int, ...]
    reward: tuple[float, ...]
    scores: tuple[str, ...]
    stop_reason: tuple[str, ...]
    seconds: tuple[float, ...]
    sample: tuple[int, ...] = ()
    finished: tuple[float, ...] = ()
    version: tuple[int | None, ...] = ()


class Unscored(NamedTuple):
    """A rollout that failed or was cancelled."""

    variant: int
    task: int
    sample: int
    status: str
    stage: str
    kind: str
    message: str
    finished: float


def task_pages(
    db: Connection, task_set: int, *, by_id: bool, bodies: bool, evaluations: bool | None = None
) -> Iterator[list[TaskRow]]:
    """In the order of the plan, or by id, which brings the groups of one task together.

    `evaluations` picks the groups that are evaluations, or those that are not.
    """
    query = "SELECT count(*), sum(samples) FROM variants WHERE task_set = ?"
    ((variants, width),) = select(db, query, (task_set,))
    rows = min(_PAGE_ROWS, _VARIANT_ROWS * variants) // width if variants else _PAGE_ROWS
    largest = scalar(db, "SELECT largest FROM task_sets WHERE no = ?", (task_set,))
    size = max(1, min(rows, _PAGE_BYTES // largest) if bodies else rows)
    after = "(id, first) > (:id, :first) ORDER BY id, first" if by_id else "no > :no ORDER BY no"
    side = "" if evaluations is None else f"AND (SELECT quiet FROM draws WHERE task = no) = {evaluations:d}"
    query = f"""SELECT no, id, first, {"body" if bodies else "NULL"} FROM tasks
                WHERE task_set = :set {side} AND {after} LIMIT :size"""
    values = {"set": task_set, "size": size, "no": 0, "id": "", "first": -1}
    while page := select(db, query, values):
        values["no"], values["id"], values["first"], _ = page[-1]
        yield page


def rollouts_of(
    db: Connection, tasks: list[TaskRow], *, plots: bool, versions: bool
) -> tuple[dict[int, Scored], dict[int, list[Unscored]]]:
    """Those with an outcome, by variant. Each column that is fetched costs time, so no row has more."""
    numbers = [task[0] for task in tasks]
    low, high = min(numbers), max(numbers)
    among = f"task {AMONG}" if high - low >= len(numbers) else "task BETWEEN ? AND ?"
    values = (json_list(numbers),) if high - low >= len(numbers) else (low, high)
    columns = "variant, task, reward, coalesce(nullif(scores, ''), '{}'), stop_reason, seconds"
    if plots:
        columns += ", sample, finished, version" if versions else ", sample, finished"
    query = f"SELECT {columns} FROM rollouts WHERE {among} AND reward IS NOT NULL ORDER BY task"
    rows = sorted(select(db, query, values), key=_VARIANT)
    scored = {no: Scored(*zip(*own, strict=True)) for no, own in itertools.groupby(rows, _VARIANT)}
    query = f"""SELECT {", ".join(Unscored._fields)} FROM rollouts
                WHERE {among} AND reward IS NULL AND status IN {FINAL} ORDER BY variant, task, sample"""
    others = itertools.groupby(map(Unscored._make, select(db, query, values)), _VARIANT)
    return scored, {no: list(own) for no, own in others}


def task_totals(db: Connection, tasks: list[TaskRow], variant: int) -> dict[int, TaskTotal]:
    query = f"""SELECT task, total(reward), min(reward), max(reward), count(reward), sum(status = 'failed'),
                       count(*)
                FROM rollouts WHERE task {AMONG} AND variant = ? AND status IN {FINAL} GROUP BY task"""
    rows = select(db, query, (json_list(task[0] for task in tasks), variant))
    return {row[0]: row for row in rows}


def spread(db: Connection, count: int) -> list[Key]:
    """Up to `count` scored rollouts, at even steps through the tasks."""
    last = scalar(db, "SELECT max(task) FROM rollouts") or 0
    query = "SELECT task, variant, sample FROM rollouts WHERE task = ? AND status = 'scored' LIMIT 1"
    return [Key(*row) for step in range(1, count + 1) for row in select(db, query, (last * step // count,))]
