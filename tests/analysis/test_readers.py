import csv
import itertools
import json
import math
import random
import statistics

import pyarrow.parquet
import pytest

from orchestrator import Orchestrator, Reply, Score
from orchestrator.analysis.statistics import ClusteredMean, pass_at_k, t_975

HOSTILE = "=cmd|' /C calc'!A0 \x1b]0;title\x07\x1b[2J [bold]x[/] \u2028\r\n\"quoted\""
REWARDS = {"a": [1, 1], "b": [1, 0], "c": [0, None], "-d": [None, None]}


@pytest.fixture
def run(out):
    remaining = {name: iter(rewards) for name, rewards in REWARDS.items()}

    async def policy(messages):
        return Reply(HOSTILE, reasoning="thinking", prompt_tokens=2, completion_tokens=3)

    async def mine(trajectory):
        return Score(next(remaining[trajectory.task.id]), {"length": 4})

    tasks = [{"id": name, "prompt": "?"} for name in REWARDS]
    Orchestrator(
        out=out, tasks=tasks, rollouts_per_task=2, concurrency=1, policy=policy, graders=mine
    ).run_sync()
    return out


def test_failures_stay_out_of_every_figure_and_denominators_are_given(cli, run):
    (variant,) = json.loads(cli("report", run, "--json").stdout)["variants"]
    assert (variant["planned"], variant["scored"], variant["failed"], variant["mean_reward"]) == (
        8,
        5,
        3,
        0.6,
    )
    assert variant["pass_at_k"] == {"1": 0.5, "2": 1.0}
    assert variant["pass_at_k_tasks"] == {"1": 3, "2": 2}
    assert variant["scores"]["mine/length"] == {"mean": 4, "count": 5}
    half = 4.302653 * math.sqrt((0.8**2 + 0.2**2 + 0.6**2) * 3 / 2) / 5
    assert variant["ci95"] == pytest.approx([0.6 - half, 0.6 + half])
    assert "over 5 rollouts of 3 tasks" in cli("report", run).stdout


def test_show_finds_a_rollout_and_prints_model_text_as_text(cli, run):
    shown = cli("show", run, "default/b/1").stdout
    assert "\x1b" not in shown and r"\x1b[2J [bold]x[/]" in shown and "(reasoning) thinking" in shown
    assert cli("show", run, "b").stdout.startswith("default/b/0")
    assert cli("show", run, "--status", "failed").stdout.startswith("default/c/1")
    assert "Ids look like 'default/a/0'" in cli("show", run, "nope", status=2).stderr


def test_the_three_formats_hold_the_same_rows(cli, run):
    rows = cli.rows(run)
    assert [row["reward"] for row in rows] == list(itertools.chain(*REWARDS.values()))
    assert (rows[0]["completion"], rows[0]["error"], rows[-1]["error"]["stage"]) == (HOSTILE, None, "grading")
    cli("export", run, "-o", "rows.parquet")
    table = pyarrow.parquet.read_table(cli.folder / "rows.parquet").to_pylist()
    assert [(r["reward"], json.loads(r["messages"])) for r in table] == [
        (r["reward"], r["messages"]) for r in rows
    ]
    cli("export", run, "-o", "rows.csv")
    with (cli.folder / "rows.csv").open(newline="", encoding="utf-8") as file:
        sheet = list(csv.DictReader(file))
    assert list(sheet[0]) == list(table[0]) == list(rows[0])
    assert (sheet[0]["completion"], sheet[-1]["task_id"], sheet[-1]["reward"]) == (f"'{HOSTILE}", "'-d", "")


@pytest.mark.parametrize("name", ["run/ledger.sqlite", "no/such/folder.csv", "run"])
def test_an_export_cannot_harm_the_run(cli, run, name):
    cli("export", run, "-o", name, status=2)
    assert len(cli.rows(run)) == 8


@pytest.mark.parametrize(("samples", "passed", "k"), [(5, 2, 1), (5, 2, 3), (6, 0, 2), (6, 5, 2), (7, 1, 7)])
def test_pass_at_k_is_the_share_of_subsets_with_a_pass(samples, passed, k):
    subsets = list(itertools.combinations(range(samples), k))
    assert pass_at_k(samples, passed, k) == pytest.approx(statistics.mean(min(s) < passed for s in subsets))


@pytest.mark.parametrize(
    ("degrees", "expected"), [(7, 2.364624), (10, 2.228139), (30, 2.042272), (10**6, 1.959966)]
)
def test_t_quantiles(degrees, expected):
    assert t_975(degrees) == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("offset", [0, 1e9])
def test_the_interval_covers_the_truth_when_rollouts_of_a_task_are_alike(offset):
    rng, covered = random.Random(0), 0
    for _ in range(1000):
        mean = ClusteredMean()
        for _ in range(40):
            ease, count = rng.betavariate(0.5, 0.5), rng.randint(6, 8)
            mean.add(sum(offset + (rng.random() < ease) for _ in range(count)), count)
        covered += mean.interval[0] <= offset + 0.5 <= mean.interval[1]
    assert 930 <= covered <= 970
