import shutil

import pytest

REWARDS = {f"t{n}": [n % 3 / 2, None if n % 10 == 0 else n % 2] for n in range(30)}
SCRIPTS = {"a": REWARDS, "b": {task: [0, 1] for task in REWARDS}}
JOB = {"scripts": SCRIPTS, "prices": {"default": {"prompt": 1e6, "completion": 0}}}


def rounded(value):
    if isinstance(value, dict):
        return {key: rounded(item) for key, item in value.items() if key not in ("latency_s", "stage_s")}
    if isinstance(value, list):
        return list(map(rounded, value))
    return round(value, 9) if isinstance(value, float) else value


def test_shards_read_together_equal_the_whole_run(rollout, play):
    whole = play("whole", **JOB)
    shards = [play(f"parts/{n}", shard=f"{n}/3", **JOB) for n in range(3)]
    expected = rounded(rollout.json("report", whole, "--by", "id"))
    assert rounded(rollout.json("report", *shards, "--by", "id", "--html", "page.html")) == expected
    assert rounded(rollout.json("report", "parts", "--by", "id")) == expected
    assert sorted(r["rollout_id"] for r in rollout.rows(*shards)) == sorted(
        row["rollout_id"] for row in rollout.rows(whole)
    )
    pairs = rollout.json("compare", whole, "parts")["pairs"]
    assert [(pair["tasks"], pair["difference"], pair["unpaired"]) for pair in pairs] == [(30, 0, 0)] * 2

    assert "Shard 3/3 is missing" in rollout("report", *shards[1:]).stdout
    assert "Shards 2/3, 3/3 are missing" in rollout("export", shards[1]).stderr
    rollout("report", *shards, "--fail-under", 0)
    rollout("report", *shards[1:], "--fail-under", 0, status=1)
    assert "are missing" in rollout("compare", whole, shards[0], "--fail-under", -1, status=1).stderr


@pytest.mark.parametrize(
    ("other", "said"),
    [
        ({}, "was not run with --shard"),
        ({"shard": "1/2"}, "overlap: both are shard 1/2"),
        ({"shard": "2/3"}, "may overlap"),
        ({"shard": "2/2", "max_turns": 3}, "max_turns was 50 and is now 3"),
        ({"shard": "2/2", "rollouts_per_task": 1}, "rollouts_per_task was 2 and is now 1"),
        ({"shard": "2/2", "scripts": {"a": REWARDS}}, "has the variant b"),
    ],
)
def test_what_is_not_one_experiment_is_refused(rollout, play, other, said):
    first, second = play("first", shard="1/2", start=False, **JOB), play("second", start=False, **JOB | other)
    for command in ("report", "export", "view"):
        assert said in rollout(command, first, second, status=2).stderr


def test_shards_of_different_task_files_are_refused(rollout, play, tmp_path):
    for n in (1, 2):
        (tmp_path / "tasks.csv").write_text(f"id,prompt\na,{n}\nb,{n}\n")
        play(f"shard-{n}", REWARDS, tasks="tasks.csv", shard=f"{n}/2", start=False)
    assert "different task files" in rollout("report", "shard-1", "shard-2", status=2).stderr


def test_a_folder_of_runs_names_them(rollout, play):
    shutil.copytree(play("runs/a", REWARDS, start=False), "runs/b")
    assert "Give one of: runs/a, runs/b" in rollout("report", "runs", status=2).stderr
