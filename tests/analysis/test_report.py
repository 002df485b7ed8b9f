import contextlib
import random
import re
import runpy
import sqlite3
from pathlib import Path

import pytest

from orchestrator.analysis import breakdown
from orchestrator.analysis.statistics import mean_interval, scale_of, sequential_interval
from orchestrator.ledger import files, scan
from support import ROOT


def passing(count, of=60, prefix="t"):
    return {f"{prefix}{n}": [float(n < count)] for n in range(of)}


def standings(board):
    return {entry["label"]: entry["standing"] for entry in board["entries"]}


def edit(run, statement):
    with contextlib.closing(sqlite3.connect(run / "ledger.sqlite")) as db, db:
        db.execute(statement)


@pytest.fixture(autouse=True)
def small_pages(monkeypatch):
    monkeypatch.setattr(scan, "_PAGE_ROWS", 14)


def test_every_figure_of_a_variant(rollout, play):
    rewards = {"a": [1, 0.5], "b": [0.5, 0], "c": [0, None], "d": [None, None], "e": [1, 1]}
    levels = {"a": {"level": 10}, "b": {"level": 10}, "c": {"level": 9}, "d": {"level": "x"}, "e": {}}
    tasks = [{"id": name, "prompt": name, "meta": level} for name, level in levels.items()]
    prices = {"default": {"prompt": 1000, "completion": 2000}}
    run = play("run", rewards, tasks=tasks, pass_threshold=0.5, prices=prices)
    edit(run, "UPDATE rollouts SET seconds = task, policy_s = 0.5, environment_s = 0.25, grading_s = 2")
    (variant,) = rollout.json("report", run, "--by", "meta.level")["variants"]
    assert variant["mean_reward"] == 4 / 7
    assert (variant["pass_at_k"], variant["pass_all_k"]) == ({"1": 0.625, "2": 1}, {"1": 0.625, "2": 2 / 3})
    assert (variant["prompt_tokens"], variant["completion_tokens"], variant["cost"]) == (70, 35, 0.14)
    assert variant["stop_reasons"] == {"done": 7}
    assert [(f["stage"], f["kind"], f["count"]) for f in variant["failures"]] == [("policy", "scripted", 3)]
    assert variant["latency_s"] == {"p50": 2, "p90": 5, "p99": 5, "max": 5}
    stages = {"policy": 0.5, "environment": 0.25, "grading": 2, "waiting": 19 / 7 - 0.75}
    assert variant["stage_s"] == pytest.approx(stages)
    slices = [(s["value"], s["scored"], s["failed"], s["mean_reward"]) for s in variant["by"]["meta.level"]]
    assert slices == [("9", 1, 1, 0), ("10", 4, 0, 0.5), ("x", 0, 2, None), (None, 2, 0, 1)]
    assert "(none)" in rollout("report", run, "--by", "meta.level").stdout


@pytest.mark.parametrize("other", ['{"b": {"value": 1}}', "{}"])
def test_each_score_is_averaged_over_the_rollouts_that_have_it(rollout, play, other):
    run = play("run", passing(2, of=4))
    edit(run, """UPDATE rollouts SET scores = '{"a": {"value": ' || task || ', "metrics": {"m": 2}}}'""")
    edit(run, f"UPDATE rollouts SET scores = nullif('{other}', '{{}}') WHERE task = 4")
    (variant,) = rollout.json("report", run)["variants"]
    found = {name: tuple(own.values()) for name, own in variant["scores"].items()}
    assert found == {"a": (2, 3), "a/m": (2, 3)} | ({"b": (1, 1)} if "b" in other else {})


def test_the_totals_of_a_live_run_do_not_lag_behind_its_figures(rollout, play, monkeypatch):
    run, read = play("run", passing(2, of=4)), scan.rollouts_of
    settled = rollout.json("report", run)

    def scored_meanwhile(*args, **keys):
        edit(run, "UPDATE rollouts SET status = 'scored', reward = 1 WHERE task = 1")
        return read(*args, **keys)

    edit(run, "UPDATE rollouts SET status = 'played', reward = NULL WHERE task = 1")
    monkeypatch.setattr(scan, "rollouts_of", scored_meanwhile)
    with files.writing(run):
        assert rollout.json("report", run) == settled


def test_a_column_that_cannot_be_used_is_named(rollout, play, monkeypatch):
    run = play("run", passing(2, of=4))
    assert "They have: id, prompt" in rollout("report", run, "--by", "levl", status=2).stderr
    monkeypatch.setattr(breakdown, "MAX_VALUES", 3)
    assert "more than 3 values" in rollout("report", run, "--by", "id", status=2).stderr


def test_a_lead_is_real_only_when_the_paired_gap_says_so(rollout, play):
    run = play("run", scripts={"weak": passing(10), "close": passing(38), "best": passing(40)})
    (board,) = rollout.json("report", run)["leaderboards"]
    assert list(standings(board).items()) == [("best", "leads"), ("close", "unclear"), ("weak", "behind")]
    assert board["entries"][2]["gap"]["mean"] == -0.5
    assert "No clear winner: best leads, but is not shown to beat close." in rollout("report", run).stdout
    assert "Variant     weak" in rollout("report", run, "--details").stdout


def test_among_many_equal_variants_none_is_called_worse(rollout, play):
    rng = random.Random(1)
    scripts = {f"v{n}": {f"t{t}": [rng.randrange(2)] for t in range(40)} for n in range(20)}
    run = play("run", scripts=scripts)
    (board,) = rollout.json("report", run)["leaderboards"]
    assert set(standings(board).values()) == {"leads", "unclear"}
    best, *_, worst = standings(board)
    (alone,) = rollout.json("compare", run, "--baseline", best, "--candidate", worst)["pairs"]
    assert alone["verdict"] == "worse"  # what picking the pair after the fact would have claimed


def test_benchmarks_are_ranked_apart_and_wordings_of_one_together(rollout, play):
    scripts = {
        "good": passing(40, 40, "x") | passing(20, 40, "y"),
        "poor": passing(20, 40, "x") | passing(0, 40, "y"),
    }
    extra = {"poor": {"tasks.system": "Be brief."}}
    for name in "xy":
        Path(f"{name}.csv").write_text("id,prompt\n" + "".join(f"t{n},{name}{n}\n" for n in range(40)))
    run = play("run", scripts=scripts, extra=extra, tasks="x.csv", sweep={"tasks.path": ["x.csv", "y.csv"]})
    report = rollout.json("report", run, "--html", "page.html")
    boards = {board["name"]: standings(board) for board in [*report["leaderboards"], report["overall"]]}
    assert boards == {name: {"good": "leads", "poor": "behind"} for name in ("x", "y", "Overall")}
    assert [entry["mean_reward"] for entry in report["overall"]["entries"]] == [0.75, 0.25]
    assert "Overall  good wins, and its lead is real." in rollout("report", run).stdout
    pairs = rollout.json("compare", run, "--baseline", "poor")["pairs"]
    assert [(p["baseline"]["name"], p["candidate"]["name"], p["difference"]) for p in pairs] == [
        (f"poor,tasks={name}", f"good,tasks={name}", 0.5) for name in "xy"
    ]
    across = ("--baseline", "good,tasks=x", "--candidate", "good,tasks=y")
    assert "40 ids name different tasks" in rollout("compare", run, *across, status=2).stderr


def test_variants_with_other_graders_are_not_comparable(rollout, play):
    async def lenient(trajectory):
        return 1

    run = play("run", scripts={"a": passing(1, 3), "b": passing(1, 3)}, extra={"b": {"graders": lenient}})
    report = rollout.json("report", run, "--html", "page.html")
    assert [len(board["entries"]) for board in report["leaderboards"]] == [1, 1] and not report["overall"]
    (pair,) = rollout.json("compare", run, "--baseline", "a", "--candidate", "b")["pairs"]
    assert "may not mean the same" in pair["warnings"][0]


def test_a_variant_cannot_win_by_failing_the_hard_tasks(rollout, play):
    dodger = {task: [reward or None] for task, (reward,) in passing(20).items()}
    scripts = {"dodger": dodger, "honest": passing(40), "broken": {task: [None] for task in dodger}}
    run = play("run", scripts=scripts, max_failure_rate=1)
    edit(run, "UPDATE meta SET value = 0.05 WHERE key = 'max_failure_rate'")
    (board,) = rollout.json("report", run, "--html", "page.html")["leaderboards"]
    assert standings(board) == {"honest": "leads", "dodger": "unclear", "broken": "unscored"}
    assert "dodger has a higher mean, but is in doubt: 40 of 60 rollouts failed" in board["verdict"]


def test_a_precision_target_gets_the_sequential_interval_over_the_finished_start(rollout, play):
    rewards = {f"t{n}": [n % 2] for n in range(200)}
    tasks = {"rows": [{"id": task, "prompt": task} for task in rewards], "shuffle": 1}
    run = play("run", rewards, tasks=tasks, precision=0.001)
    edit(run, "DELETE FROM rollouts WHERE task = 101")
    (variant,) = rollout.json("report", run)["variants"]
    first = [row["reward"] for row in rollout.rows(run)[:100]]
    assert variant["ci_method"] == "sequential"
    assert variant["ci95"] == pytest.approx(sequential_interval(first, scale_of(0, 1)))
    assert "valid under repeated looks" in rollout("report", run, "--html", "page.html").stdout
    assert "valid under repeated looks" in (run.parent / "page.html").read_text()
    assert rollout.json("compare", run, run)["pairs"][0]["ci_method"] == "sequential"


async def test_a_task_drawn_many_times_is_one_cluster(rollout, job):
    async with job("run", {f"t{n}": [n % 2] * 2 for n in range(10)}) as engine:
        for step in range(4):
            await engine.collect(groups=10, policy_version=step)
    report = rollout.json("report", engine.out, "--html", "page.html")
    (variant,) = report["variants"]
    assert (variant["scored"], variant["tasks"], variant["pass_at_k_tasks"]["2"]) == (80, 10, 40)
    assert variant["ci95"] == pytest.approx(mean_interval([0, 1] * 5, [1] * 10, scale_of(0, 1)))
    assert "mix policy versions" in report["summary"]["warnings"][0]
    assert "by policy version" in (engine.out.parent / "page.html").read_text()
    assert rollout.json("compare", engine.out, engine.out)["pairs"][0]["tasks"] == 10


def test_a_run_with_no_rollouts(rollout, play):
    run = play("run", scripts={"a": passing(1, 2), "b": passing(1, 2)}, start=False)
    report = rollout.json("report", run, "--html", "page.html", "--by", "id")
    assert [(v["pending"], v["mean_reward"], v["ci95"]) for v in report["variants"]] == [(2, None, None)] * 2
    assert "No rollout has been scored" in rollout("report", run, "--details").stdout
    assert "No task has a score" in rollout("compare", run).stdout and rollout.rows(run) == []
    for command in ("report", "compare"):
        rollout(command, run, "--fail-under", -1, status=1)


@pytest.mark.parametrize(
    "rewards", [[0, 0], [-7.5, -7.5], [1e-300, 2e-300], [1.7e308, -1.7e308], range(-20, 20)]
)
def test_any_rewards_can_be_ranked_and_drawn(rollout, play, rewards):
    script = {f"t{n}": [reward] for n, reward in enumerate(rewards)}
    page = rollout("report", play("run", scripts={"a": script, "b": script}), "--html", "-").stdout
    assert "No winner: a and b tie" in page and '"nan' not in page


def test_the_gate_needs_a_good_mean_over_the_whole_run(rollout, play):
    run = play("run", scripts={"a": passing(5, 10), "b": passing(7, 10)})
    rollout("report", run, "--fail-under", 0.5)
    said = rollout("report", run, "--fail-under", 0.6, status=1).stderr
    assert "a has mean 0.5" in said and "b has" not in said
    rollout("report", run, "--fail-under", "nan", status=1)
    failed = "status = 'failed', reward = NULL, stage = 's', kind = 'k', message = ''"
    edit(run, f"UPDATE rollouts SET {failed} WHERE task = 9")
    assert "max_failure_rate" in rollout("report", run, "--fail-under", 0.5, status=1).stderr
    edit(run, "DELETE FROM rollouts WHERE task = 9")
    assert "needs the whole run" in rollout("report", run, "--fail-under", 0.5, status=1).stderr


def test_the_benchmark_builds_a_ledger_that_the_report_reads(rollout, out):
    runpy.run_path(str(ROOT / "benchmarks/million_rows.py"))["build"](out, 320, 4, 4)
    report = rollout.json("report", out)
    assert report["complete"] and len(rollout.rows(out)) == report["summary"]["planned"] == 320


def test_a_variant_from_before_a_new_axis_is_ranked_and_chosen_by_its_new_name(rollout, play):
    play("run", passing(1, 2), sweep={"max_turns": [1]})
    run = play("run", passing(1, 2), sweep={"max_turns": [1], "rollout_attempts": [3, 4]})
    (board,) = rollout.json("report", run)["leaderboards"]
    assert [(entry["name"], entry["label"]) for entry in board["entries"]] == [
        ("max_turns=1", "max_turns=1,rollout_attempts=3"),
        ("max_turns=1,rollout_attempts=4", "max_turns=1,rollout_attempts=4"),
    ]
    (pair,) = rollout.json("compare", run, "--baseline", "rollout_attempts=3")["pairs"]
    assert pair["baseline"]["name"] == "max_turns=1"


def test_huge_rewards_stop_neither_a_precision_target_nor_its_report(rollout, play):
    script = {f"t{n}": [n * 1e200] for n in range(40)}
    tasks = {"rows": [{"id": name, "prompt": name} for name in script], "shuffle": True}
    (variant,) = rollout.json("report", play("run", script, tasks=tasks, precision=0.1))["variants"]
    assert (variant["scored"], variant["ci95"]) == (40, None)
    assert variant["mean_reward"] == pytest.approx(19.5e200)


def test_a_training_report_says_what_it_lacks(rollout, job):
    def report():
        found = rollout.json("report", engine.out)
        return found["variants"][0], " ".join(found["summary"]["warnings"])

    with job("run", {"a": [1, 0], "b": [0, 1]}, training={"keep_batches": 1}) as engine:
        engine.collect_sync(2, policy_version=0)
        assert "keep_batches" not in report()[1]
        engine.collect_sync(2, policy_version=1)
        variant, said = report()
        assert (variant["scored"], variant["prompt_tokens"]) == (4, 80)
        assert "Tokens and cost still count them" in said


def test_evaluations_are_in_no_mean_of_training(rollout, job):
    rewards = {"a": [1, 0], "b": [1, 0], "held": [1, 1], "lost": [None, None]}
    trained = [{"id": name, "prompt": name} for name in "ab"]
    with job("run", rewards, tasks=trained, max_failure_rate=1) as engine:
        engine.collect_sync(2, policy_version=0)
        engine.evaluate_sync(tasks=[{"prompt": "held"}, {"prompt": "lost"}], policy_version=0)
    report = rollout.json("report", engine.out, "--html", "page.html")
    fields = ("name", "planned", "scored", "failed", "mean_reward", "prompt_tokens")
    for source in (report, report["summary"], rollout.json("status", engine.out)):
        assert [[variant[field] for field in fields] for variant in source["variants"]] == [
            ["default", 4, 4, 0, 0.5, 40],
            ["default,evaluation", 4, 2, 2, 1, 20],
        ]
    assert [len(board["entries"]) for board in report["leaderboards"]] == [1, 1]
    pairs = rollout.json("compare", engine.out, engine.out)["pairs"]
    assert [(pair["tasks"], pair["candidate"]["mean_reward"]) for pair in pairs] == [(2, 0.5), (1, 1)]
    assert {row["variant"] for row in rollout.rows(engine.out)} == {"default"}


def test_a_total_cost_is_withheld_while_a_price_is_missing(rollout, play):
    price = {"prices": {"default": {"prompt": 1000, "completion": 0}}}
    scripts = {"paid": {"a": [1]}, "other": {"a": [0]}}
    run = play("run", scripts=scripts, extra={"paid": price})
    report = rollout.json("report", run, "--html", "page.html")
    assert ([own["cost"] for own in report["variants"]], report["summary"]["cost"]) == ([0.01, None], None)
    for shown in (
        rollout("report", run).stdout,
        rollout("status", run).stdout,
        Path("page.html").read_text(),
    ):
        assert "no price for default, used by other" in shown and "Cost  " not in shown
    summary = rollout.json("status", play("run", scripts=scripts, **price))
    assert (summary["cost"], summary["warnings"]) == (0.02, [])
    assert rollout.json("status", play("free", scripts=scripts))["warnings"] == []


def test_one_shard_without_a_price_withholds_the_cost(rollout, play):
    first = play("1", passing(4, of=8), shard="1/2")
    second = play("2", passing(4, of=8), shard="2/2", prices={"default": {"prompt": 1, "completion": 1}})
    for order in ((first, second), (second, first)):
        assert rollout.json("report", *order)["summary"]["cost"] is None


def test_pass_at_k_over_fewer_tasks_says_so_on_the_leaderboard(rollout, play):
    whole = {"a": [1, 0], "b": [0, 0], "c": [0, 0]}
    run = play("run", scripts={"x": whole, "y": whole | {"c": [0, None]}}, max_failure_rate=1)
    assert re.search(r"counted over .*\n  y .* 2 tasks .*\n  x .* 3 tasks", rollout("report", run).stdout)
    page = rollout("report", run, "--html", "-").stdout
    assert page.count("tasks †") == page.count("over 2 tasks †") == page.count("not the number solved") == 1


def test_the_overall_verdict_names_who_was_left_out(rollout, play):
    scripts = {name: passing(1, 2, prefix=name) for name in ("one", "two")}
    extra = {name: {"tasks": [{"id": task, "prompt": task} for task in scripts[name]]} for name in scripts}
    run = play("run", scripts=scripts, extra=extra, sweep={"max_turns": [1, 2]})
    assert "Left out" not in rollout.json("report", run)["overall"]["verdict"]
    play("run", scripts={"one": scripts["one"]}, extra=extra, sweep={"max_turns": [1, 2, 3]})
    verdict = rollout.json("report", run)["overall"]["verdict"]
    assert verdict.endswith("Left out, as not on every leaderboard: max_turns=3.")
