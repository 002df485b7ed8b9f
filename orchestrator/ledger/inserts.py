"""Inserts many rows with one statement, since each statement must win the GIL back from the event loop."""

import itertools
import sqlite3
from collections.abc import Iterator, Sequence
from typing import Any

from orchestrator.ledger.connection import Connection

_MOST_VARIABLES = 32_000


def insert(db: Connection, statement: str, rows: Sequence[Sequence[Any]]) -> int:
    """`statement` has `{}` in place of the rows. Returns how many it changed."""
    if not rows:
        return 0
    most = min(db.getlimit(sqlite3.SQLITE_LIMIT_VARIABLE_NUMBER), _MOST_VARIABLES) // len(rows[0])
    changed = 0
    for start in range(0, len(rows), most):
        source, values = _source(rows[start : start + most])
        try:
            changed += db.execute(statement.format(source), list(values)).rowcount
        except (OverflowError, UnicodeEncodeError) as error:  # a huge integer, or half a surrogate pair
            raise sqlite3.DataError(error) from error
    return changed


def _source(rows: Sequence[Sequence[Any]]) -> tuple[str, Iterator[Any]]:
    """A query for the rows. Most columns have one value in all of them, which is parsed and bound once."""
    terms, shared, varying = [], [], list[tuple[Any, ...]]()
    for column in zip(*rows, strict=True):
        if varying and column[0] == column[-1] and column.count(column[0]) == len(column):
            shared.append(column[0])
            terms.append("?")
        else:
            varying.append(column)
            terms.append(f"column{len(varying)}")
    marks = ",".join([f"({','.join('?' * len(varying))})"] * len(rows))
    # Without a WHERE, an upsert's ON would be read as a join's.
    query = f"SELECT {','.join(terms)} FROM (VALUES {marks}) WHERE true"
    return query, itertools.chain(shared, *zip(*varying, strict=True))
