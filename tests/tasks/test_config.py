import subprocess
import sys

import pytest
from pydantic import ValidationError

from orchestrator.tasks.config import TasksConfig


def test_rows_are_neither_copied_nor_consumed():
    rows = ({"prompt": word} for word in ("a", "b"))
    config = TasksConfig(rows=rows)
    assert config.rows is rows
    assert "rows" not in config.model_dump(mode="json")
    assert config.identity() == {}
    assert len(list(rows)) == 2


@pytest.mark.parametrize(("given", "seed"), [(True, 0), (False, None), (None, None), (0, 0), (7, 7)])
def test_shuffle_is_a_seed(given, seed):
    assert TasksConfig(path="t.csv", shuffle=given).shuffle == seed


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"path": "t.csv", "rows": []}, "not both"),
        ({"rows": "t.csv"}, "name a file with `path`"),
        ({"rows": {"prompt": "a"}}, "a list of rows"),
        ({"rows": [], "encoding": "utf-9"}, "text encoding"),
        ({"rows": [], "encoding": "base64"}, "text encoding"),
        ({"rows": [], "delimiter": ";;"}, "one character"),
        ({"rows": [], "template": "Solve {question}"}, "write {{ question }} instead of {question}"),
        ({"rows": [], "template": "{{ q }}", "messages": "chat"}, "`template` or `messages`"),
        ({"rows": [], "limit": 0}, "greater than or equal to 1"),
    ],
)
def test_mistakes_are_named(keys, words):
    with pytest.raises(ValidationError) as caught:
        TasksConfig(**keys)
    assert words in caught.value.errors()[0]["msg"]


def test_heavy_libraries_wait_until_they_are_needed():
    code = "import sys, orchestrator.tasks.source; print({'jinja2', 'pyarrow'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
