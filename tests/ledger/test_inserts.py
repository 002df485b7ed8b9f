import contextlib
import random
import sqlite3

import pytest

from orchestrator.ledger.inserts import insert

TABLE = "(no INTEGER PRIMARY KEY, a INTEGER, b REAL, c TEXT, d BLOB)"
VALUES = [
    [None, 0, 1, True, 2**62],
    [None, 0.0, 1, 1.0, 0.1 + 0.2, 5e-324],
    [None, "", "1", "'); DROP TABLE ours; --", "é"],
    [None, b"", b"\0x"],
]


@pytest.fixture
def db():
    with contextlib.closing(sqlite3.connect(":memory:")) as db:
        db.executescript(f"CREATE TABLE ours {TABLE}; CREATE TABLE plain {TABLE}")
        yield db


@pytest.mark.parametrize("seed", range(30))
def test_rows_are_stored_as_if_one_by_one_and_in_order(db, seed):
    rng = random.Random(seed)
    db.setlimit(sqlite3.SQLITE_LIMIT_VARIABLE_NUMBER, rng.choice([4, 50, 999, 32_766]))
    pools = [rng.sample(values, rng.choice([1, 1, 2, len(values)])) for values in VALUES]
    rows = [tuple(map(rng.choice, pools)) for _ in range(rng.choice([0, 1, 2, 3, 700]))]
    assert insert(db, "INSERT INTO ours (a, b, c, d) {}", rows) == len(rows)
    db.executemany("INSERT INTO plain (a, b, c, d) VALUES (?, ?, ?, ?)", rows)
    ours, plain = (db.execute(f"SELECT * FROM {name}").fetchall() for name in ("ours", "plain"))
    assert repr(ours) == repr(plain)


def test_an_upsert_counts_only_the_rows_that_it_changed(db):
    upsert = "INSERT INTO ours (no, a) {} ON CONFLICT (no) DO UPDATE SET a = excluded.a WHERE a < excluded.a"
    assert insert(db, upsert, [(1, 1), (2, 5)]) == 2
    assert insert(db, upsert, [(1, 3), (2, 3), (3, 3)]) == 2
    assert db.execute("SELECT no, a FROM ours").fetchall() == [(1, 3), (2, 5), (3, 3)]


@pytest.mark.parametrize("value", [2**64, "\ud800"])
def test_a_value_that_cannot_be_stored_is_a_data_error(db, value):
    with pytest.raises(sqlite3.DataError):
        insert(db, "INSERT INTO ours (no, a) {}", [(1, value), (2, value)])
