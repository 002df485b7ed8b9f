"""Runs the examples in docs/openenv.md."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from orchestrator.environments.actions import ActionFormat
from orchestrator.environments.openenv.config import OpenEnvConfig
from orchestrator.testing import SimulatedEnvironment

PAGE = (Path(__file__).parents[3] / "docs/openenv.md").read_text()
JOB, TASKS, FORMATS, OWN_FORMATS = re.findall(r"```\w+\n(.*?)```", PAGE, re.DOTALL)
ACTIONS = re.findall(r"^\| `(\{.*?)` \| `(.*?)` \| `?(.*?)`? \|$", PAGE, re.MULTILINE)
PLAYER = """
import re

def play(messages):
    if len(messages) == 1:
        return "Hello."
    heard = " ".join(message["content"] for message in messages if message["role"] == "user")
    low = max(map(int, re.findall(r"(\\d+) is too low", heard)), default=0)
    high = min(map(int, re.findall(r"(\\d+) is too high", heard)), default=101)
    return ("GUESS " if "GUESS" in heard else "") + str((low + high) // 2)
"""


def play(folder, overrides=""):
    """Runs the page's job, with our servers and a scripted player in place of the page's addresses."""
    (folder / "tasks.jsonl").write_text(TASKS)
    (folder / "formats.py").write_text(FORMATS)
    (folder / "player.py").write_text(PLAYER)
    with SimulatedEnvironment() as first, SimulatedEnvironment() as second:
        job = yaml.safe_load(JOB) | (yaml.safe_load(overrides) or {})
        job["policy"] = {"type": "python", "target": "player.py:play"}
        urls = {"http://127.0.0.1:8001": first.url, "http://127.0.0.1:8002": second.url}
        (folder / "job.yaml").write_text(re.sub(r'http://[^"]+', lambda url: urls[url[0]], json.dumps(job)))
        rollout(folder, "run", "job.yaml", "--out", "run")
    rows = [json.loads(line) for line in rollout(folder, "export", "run").splitlines()]
    assert [row["reward"] for row in rows] == [1] * 8
    return rows, (first.episodes, second.episodes)


def rollout(folder, *arguments):
    command = [Path(sys.executable).with_name("rollout"), *arguments]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_the_first_job(tmp_path):
    rows, episodes = play(tmp_path)
    assert episodes == (8, 0)
    endings = {row["messages"][-1]["content"] for row in rows if row["task_id"] == "second"}
    assert endings == {f"{SimulatedEnvironment.secret_for(7)} is right."}


def test_own_formats(tmp_path):
    rows, episodes = play(tmp_path, OWN_FORMATS)
    assert sum(episodes) == 8
    assert [message["content"] for message in rows[0]["messages"][:4]] == [
        "Guess my number from 1 to 100. Answer with GUESS and a number.",
        "Hello.",
        "Invalid action: write GUESS and then a number.",
        "GUESS 50",
    ]


def test_the_table_of_actions():
    assert len(ACTIONS) == PAGE.count("\n| `{") > 0
    for fields, reply, action in ACTIONS:
        form = ActionFormat({"properties": json.loads(fields), "required": list(json.loads(fields))})
        if action == "invalid":
            with pytest.raises(ValueError, match="no valid JSON"):
                form.parse(reply)
        else:
            assert form.parse(reply) == json.loads(action)


def test_every_key_is_documented():
    documented = set(re.findall(r"^\| `(\w+)` \|", PAGE, re.MULTILINE))
    assert documented == set(OpenEnvConfig.model_fields) - {"type"}
