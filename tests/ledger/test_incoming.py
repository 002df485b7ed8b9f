import contextlib
import json
import sqlite3

import pytest

from orchestrator.errors import ConfigError
from orchestrator.ledger import files
from orchestrator.ledger.incoming import Incoming, NewSet
from orchestrator.tasks.config import TasksConfig
from orchestrator.tasks.rows import Skipped
from orchestrator.tasks.source import placed_tasks
from orchestrator.types import Task


@pytest.fixture(params=["incoming", "tasks"])
def stored(request, tmp_path):
    def write(**keys):
        config = TasksConfig(**keys)
        with files.writing(tmp_path / "out") as db, files.transaction(db):
            db.execute("INSERT INTO tasks (task_set, id, body) VALUES (2, '3', '{}')")
            writer = Incoming(db, None, None) if request.param == "incoming" else NewSet(db, 1)
            writer.write(placed_tasks(config, needs_prompt=True, skipped=Skipped(allowed=False)))
            query = f"SELECT id, context, body FROM {request.param} WHERE body != '{{}}' ORDER BY no"
            rows = db.execute(query).fetchall()
        assert writer.longest == max(len(body) for *_, body in rows)
        return rows

    return write


def test_copies_stay_separate_tasks_in_their_order_across_statements(stored):
    def one_dict_reused():
        row = {}
        for number in range(500):
            row["prompt"] = f"p{number % 70}"
            yield row

    rows = stored(rows=one_dict_reused())
    tasks = [json.loads(body) for *_, body in rows]
    assert [task["row"]["prompt"] for task in tasks] == [f"p{number % 70}" for number in range(500)]
    assert [(task["id"], None) for task in tasks] == [row[:2] for row in rows]
    assert rows[490][0] == f"{rows[0][0]}-00000008"


def test_a_context_stays_with_its_task(stored):
    tasks = [Task(id=str(number), messages=[{"role": "user", "content": "p"}]) for number in range(400)]
    tasks[200].context = {"to": "me"}
    assert {row[:2] for row in stored(rows=tasks) if row[1] is not None} == {("200", '{"to":"me"}')}


@pytest.mark.parametrize(("first", "again"), [(3, 4), (3, 400), (159, 160), (160, 999), (700, 701)])
def test_a_repeated_id_names_both_lines(stored, tmp_path, first, again):
    rows = [{"id": first if number == again else number, "prompt": "p"} for number in range(1000)]
    (tmp_path / "t.jsonl").write_text("\n\n".join(map(json.dumps, rows)))
    problem = rf"t.jsonl:{2 * again + 1}: the id '{first}' is also at t.jsonl:{2 * first + 1}\."
    with pytest.raises(ConfigError, match=problem):
        stored(path=tmp_path / "t.jsonl")


def test_a_repeated_id_in_a_later_file_is_named_before_a_bad_row_after_it(stored, tmp_path):
    (tmp_path / "a.csv").write_text("id,prompt\n1,p\n2,p\n")
    (tmp_path / "b.csv").write_text("id,prompt\n1,p\n2,p\n2,p\n3,\n")
    with pytest.raises(ConfigError, match=r"b.csv:4: the id 'b/2' is also at .*b.csv:3\."):
        stored(path=tmp_path / "*.csv")


@pytest.mark.parametrize("fails", [False, True])
def test_planning_leaves_its_checkpoint_to_the_next_commit(tmp_path, fails):
    def settings():
        return [db.execute(f"PRAGMA {name}").fetchone() for name in ("cache_size", "wal_autocheckpoint")]

    ledger, megabytes = tmp_path / files.LEDGER, 10
    with files.writing(tmp_path) as db:
        before = settings()
        with contextlib.suppress(InterruptedError), files.planning_transaction(db):
            rows = [(number, "x" * 2**20) for number in range(megabytes)]
            db.executemany("INSERT INTO tasks (task_set, id, body) VALUES (1, ?, ?)", rows)
            if fails:
                raise InterruptedError
        assert settings() == before
        assert ledger.stat().st_size < 2**20
        with contextlib.closing(sqlite3.connect(ledger)) as reader:
            assert reader.execute("SELECT count(*) FROM tasks").fetchone() == (0 if fails else megabytes,)
        files.set_meta(db, later=1)
        assert ledger.stat().st_size // 2**20 == (0 if fails else megabytes)
