import random
import sqlite3

import pytest

from orchestrator import ConfigError
from orchestrator.config.load import load_variants
from orchestrator.ledger import files, outbox, plan, store
from orchestrator.ledger.records import Ack, Record, Row
from orchestrator.util.secrets import Secrets
from support import sums

ORDER = {"pending": 0, "played": 1, "graded": 2, "scored": 3, "failed": 3, "cancelled": 3}


@pytest.fixture
def db(out):
    job = {
        "tasks": sums(5),
        "rollouts_per_task": 2,
        "policy": "simulated",
        "graders": "numeric",
        "feedback": print,
    }
    with files.writing(out) as db:
        plan.prepare(db, load_variants(job), Secrets(), None, lambda: False)
        yield db


def record(task, sample=0, attempt=1, status="scored", reward=1.0):
    fields = dict(Row._field_defaults)
    fields |= {
        "task": task,
        "variant": 0,
        "sample": sample,
        "attempt": attempt,
        "quiet": False,
        "status": status,
    }
    fields |= {"reward": reward if status == "scored" else None}
    return Record(Row(**fields), b"{}")


@pytest.mark.parametrize("seed", range(20))
def test_late_repeated_and_backward_writes_change_nothing(db, seed):
    rng, model, owed = random.Random(seed), {}, {}
    for _ in range(25):
        if rng.random() < 0.2:
            store.retry_failed(db)
            for key, (attempt, status, _) in model.items():
                if status in ("failed", "cancelled"):
                    model[key] = (attempt + 1, "pending", None)
                    del owed[key]
        batch, expected = [], []
        for _ in range(rng.randint(1, 6)):
            key = (rng.randint(1, 5), rng.randrange(2))
            current, state, _ = model.get(key, (1, "pending", None))
            attempt, status = rng.randint(1, current), rng.choice(list(ORDER)[1:])
            batch.append(new := record(*key, attempt, status, rng.random() * 10 ** rng.randint(-200, 200)))
            if attempt == current and ORDER[status] > ORDER[state]:
                model[key] = (attempt, status, new.row.reward)
                expected.append(new)
                if ORDER[status] == 3:
                    owed[key] = model[key]
        assert list(store.commit(db, batch)) == expected
        rows = db.execute("SELECT task, sample, attempt, status, reward FROM rollouts")
        assert {row[:2]: row[2:] for row in rows} == model
        due, _ = outbox.due(db, "print", 1e12, [], 100)
        assert len(due) == len(owed)
        assert {(o.task_no, o.sample): (o.attempt, o.status, o.events("r")[-1].reward) for o in due} == owed
        unfinished = {
            (a.key.task, a.key.sample) for task in store.unfinished(db, 0, 0) for a in task.assignments()
        }
        assert unfinished == {(t, s) for t in range(1, 6) for s in range(2)} - set(owed)


def test_a_score_is_not_committed_without_its_feedback(db):
    db.execute("CREATE TRIGGER full BEFORE INSERT ON outbox BEGIN SELECT RAISE(FAIL, 'disk full'); END")
    with pytest.raises(sqlite3.DatabaseError):
        store.commit(db, [record(1)])
    assert db.execute("SELECT count(*) FROM rollouts").fetchone() == (0,)


def test_the_schema_refuses_a_reward_on_a_failure(db):
    failure = record(1, status="failed")
    with pytest.raises(sqlite3.IntegrityError):
        store.commit(db, [failure._replace(row=failure.row._replace(reward=0.0))])


def test_a_batch_may_need_more_variables_than_a_statement_takes(db):
    db.setlimit(sqlite3.SQLITE_LIMIT_VARIABLE_NUMBER, 50)
    assert len(store.commit(db, [record(task, sample) for task in range(1, 6) for sample in range(2)])) == 10
    assert outbox.counts(db)["print"].pending == 20


def test_deleting_a_trajectory_does_not_write_it_again_and_its_room_is_reused(db, out):
    body = b"x" * 2**21
    store.commit(db, [record(1)._replace(body=body)])
    db.execute("PRAGMA wal_checkpoint(TRUNCATE)")
    db.execute("DELETE FROM trajectories")
    assert (out / f"{files.LEDGER}-wal").stat().st_size < len(body) / 10
    store.commit(db, [record(2)._replace(body=body)])
    db.execute("PRAGMA wal_checkpoint(TRUNCATE)")
    assert (out / files.LEDGER).stat().st_size < 1.5 * len(body)
    assert store.stored(db, 2, 0)[0].body == body


def test_acknowledgements_move_calls_between_the_counts(db):
    store.commit(db, [record(1), record(2), record(3)])
    store.commit(db, [], [Ack(1, 2), Ack(2, 1, dead=True, error="no"), Ack(3, 0, due=50, error="later")])
    assert outbox.counts(db)["print"] == outbox.SinkCounts(delivered=3, pending=2, dead=1)
    assert outbox.due(db, "print", 49, [], 10)[0] == []
    assert outbox.requeue_dead(db) == 1
    assert [(row.no, row.sent) for row in outbox.due(db, "print", 0, [3], 10)[0]] == [(2, 1)]


def test_a_run_directory_has_one_writer(db, out):
    assert files.is_live(out)
    with pytest.raises(ConfigError, match=r"in use by process \d+"), files.writing(out):
        pass


@pytest.mark.parametrize(
    ("filesystem", "mode"),
    [
        ("ext4", "WAL"),
        ("apfs", "WAL"),
        ("nfs4", "TRUNCATE"),
        ("lustre", "TRUNCATE"),
        ("fuse.sshfs", "TRUNCATE"),
    ],
)
def test_network_file_systems_do_not_get_wal(out, monkeypatch, filesystem, mode):
    assert files.filesystem_of(out.parent)
    monkeypatch.setattr(files, "filesystem_of", lambda _: filesystem)
    with files.writing(out) as db:
        assert db.execute("PRAGMA journal_mode").fetchone()[0].upper() == mode
        assert db.execute("PRAGMA synchronous").fetchone() == (2,)


@pytest.mark.parametrize(
    ("damage", "message"),
    [("PRAGMA user_version = 99", "newer release"), ("PRAGMA application_id = 1", "another program")],
)
def test_a_foreign_ledger_is_refused(out, damage, message):
    with files.writing(out) as db:
        db.execute(damage)
    for opener in (files.writing, files.reading):
        with pytest.raises(ConfigError, match=message), opener(out):
            pass


def test_a_file_that_is_no_database_is_left_alone(out):
    out.mkdir()
    (out / files.LEDGER).write_text("notes " * 100)
    with pytest.raises(ConfigError, match="not a database"), files.writing(out):
        pass
    assert (out / files.LEDGER).read_text() == "notes " * 100
