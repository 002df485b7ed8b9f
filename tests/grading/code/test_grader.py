import re

import pytest
import yaml

from orchestrator import Orchestrator, read_rollouts
from orchestrator.cli.benchmarks import RECIPES
from orchestrator.errors import ConfigError
from orchestrator.grading.base import GraderSection
from orchestrator.grading.code.config import CodeConfig
from orchestrator.sandbox.config import ContainerConfig
from orchestrator.sandbox.unconfined import Unconfined
from support import ROOT
from support.code import CHECK, STDIN, CodeContract, expect, fenced
from support.graders import section
from support.runs import rollout  # noqa: F401


class TestUnconfined(CodeContract):
    @pytest.fixture
    def settings(self):
        return {"type": "none"}


def blocks(page):
    return re.findall(r"```\w+\n(.*?)```", (ROOT / "docs" / page).read_text(encoding="utf-8"), re.DOTALL)


def test_the_page_s_job_and_its_check(rollout, tmp_path):  # noqa: F811
    job, commands, _ = blocks("code.md")
    job = job.replace("type: code", "type: code, sandbox: none")
    (tmp_path / "job.yaml").write_text(job)
    checked, _ = [rollout(*line.split()[1:]).stdout for line in commands.splitlines()]
    assert "reference solutions for code: all 1 " in checked
    _, second = rollouts = sorted(read_rollouts(tmp_path / "run"), key=lambda own: own.sample)
    assert [own.reward for own in rollouts] == [1, 0.5]
    assert second.scores["code"].note in (ROOT / "docs/code.md").read_text(encoding="utf-8")
    (tmp_path / "job.yaml").write_text(job.replace("2 * x", "3 * x"))
    assert "it returned 6" in rollout("check", "job.yaml", status=1).stdout


async def test_the_pages_other_examples(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    settings, plug_in, own = blocks("sandboxes.md")
    assert section(type="code", **yaml.safe_load(settings)).sandbox.spec().read_only == [tmp_path / "data"]
    (tmp_path / "low_priority.py").write_text(plug_in)
    perl = yaml.safe_load(blocks("code.md")[-1]) | yaml.safe_load(own)
    assert perl.pop("type") == "code"
    await expect(STDIN, {"undef $/; ($a, $b) = split ' ', <>; print $a + $b": None}, **perl)


def test_the_sandbox_shows_no_task_file_and_the_run_stores_no_credential(rollout, tmp_path):  # noqa: F811
    (data := tmp_path / "data").mkdir()
    (data / "tasks.jsonl").write_text('{"prompt": "def f(): return 1", "test_list": ["assert f() == 1"]}')
    sandbox = {"type": "none", "env": {"GAME_TOKEN": "made-up-value", "LEVEL": "hard-level"}}
    job = {"tasks": "data/tasks.jsonl", "policy": {"type": "recorded", "column": "prompt"}}
    (tmp_path / "job.yaml").write_text(yaml.dump(job | {"graders": [{"type": "code", "sandbox": sandbox}]}))
    refused = rollout("run", "job.yaml", "--set", "graders.0.sandbox.read_only=data", status=2)
    assert "would show the model the task file" in " ".join(refused.stderr.split())
    rollout("run", "job.yaml", "--out", "run")
    stored = b"".join(file.read_bytes() for file in (tmp_path / "run").iterdir())
    assert b"hard-level" in stored and b"made-up-value" not in stored


def test_every_key_is_documented():
    def listed(page):
        return set(re.findall(r"(?m)^\| `(\w+)` \|", (ROOT / "docs" / page).read_text(encoding="utf-8")))

    assert listed("code.md") == CodeConfig.known_keys() - GraderSection.known_keys()
    assert listed("sandboxes.md") >= ContainerConfig.known_keys() - {"type"}


@pytest.mark.parametrize(
    ("name", "question", "reply"),
    [
        ("humaneval", "initials", '    return "".join(word[0] for word in name.upper().split())'),
        ("mbpp", "egg_boxes(13)", "def egg_boxes(n): return (n + 5) // 6"),
        ("livecodebench", "countFitting", "def countFitting(a: List, n): return sum(h <= n for h in a)"),
    ],
)
def test_the_recipes_score_only_the_right_reply(name, question, reply, out):
    async def policy(messages):
        assert "halve" not in messages[-1]["content"]  # outside MBPP's test split
        return fenced(reply) if question in messages[-1]["content"] else ""

    overrides = {"policy": policy, "graders.0.sandbox": "none"}
    Orchestrator.from_config(RECIPES / name / "job.yaml", out=out, overrides=overrides).run_sync()
    assert sorted(own.reward for own in read_rollouts(out))[-2:] == [0, 1]
    assert not any(own.error for own in read_rollouts(out))


def test_without_bubblewrap_the_run_stops_before_any_model_call(monkeypatch, tmp_path, out):
    monkeypatch.setenv("PATH", str(tmp_path))
    calls = []
    job = Orchestrator.from_config(RECIPES / "mbpp/job.yaml", out=out, overrides={"policy": calls.append})
    with pytest.raises(ConfigError, match="`bwrap` is not on PATH"):
        job.run_sync()
    assert not calls


def test_a_sandbox_that_does_not_start_gives_no_reward(out, quick_retries):
    replied = []

    class Failing(Unconfined):
        async def open(self, spec):
            if replied:
                raise OSError("no room")
            return await super().open(spec)

    async def policy(messages):
        replied.append(True)
        return "    return 2 * x"

    job = {"tasks": [CHECK], "policy": policy, "graders": [{"type": "code", "sandbox": Failing}]}
    Orchestrator.from_config(job, out=out).run_sync()
    assert [(own.reward, own.error.kind) for own in read_rollouts(out)] == [(None, "sandbox")]
