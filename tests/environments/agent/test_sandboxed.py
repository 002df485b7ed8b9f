import os
import subprocess
from pathlib import Path

import pytest

from orchestrator.errors import ConfigError
from orchestrator.sandbox import leftovers
from support.sandboxed_agent import SandboxedAgentContract


class TestUnconfined(SandboxedAgentContract):
    @pytest.fixture
    def settings(self):
        return {"type": "none"}

    async def test_the_socket_of_a_killed_run_is_swept_and_its_own_is_removed(self, play):
        with subprocess.Popen(["true"]) as dead:
            ours = leftovers.new_name()
        (left := Path("/tmp", ours.replace(f"-{os.getpid()}-", f"-{dead.pid}-") + ".sock")).touch()
        await play("ask('one')")
        assert not left.exists()
        assert not list(Path("/tmp").glob(f"{ours.rpartition('-')[0]}-*.sock"))

    @pytest.mark.parametrize("sandbox", ["none", None])
    async def test_the_row_lacks_the_code_graders_tests_and_solution(self, play, sandbox):
        row = {"prompt": "?", "level": 2, "Test_List": ["assert f() == 1"], "solution": "def f(): return 1"}
        job = {"tasks": [row], "graders": [{"type": "code", "sandbox": "none"}]}
        script = "ask('one'); print(*sorted(json.load(open(os.environ['ROLLOUT_TASK_FILE']))))"
        assert (await play(script, job, sandbox=sandbox)).trajectory.completion == "level prompt"

    @pytest.mark.parametrize(
        ("keys", "words"),
        [
            ({"command": None, "target": "main.py:ask"}, "only a `command` can run in a sandbox"),
            ({"sandbox": None, "keep": "out"}, "this needs `sandbox`"),
            ({"folder": "."}, "runs in sandbox.workdir"),
            ({"command": ["cat", "tasks.jsonl"]}, "would show the model the task file"),
        ],
    )
    async def test_mistakes(self, play, keys, words):
        with pytest.raises(ConfigError, match=words):
            await play("", **keys)
