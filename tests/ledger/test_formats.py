"""A run directory of every released format still opens whole. The dumps in formats/ are never rewritten."""

import contextlib
import sqlite3
from pathlib import Path

import pytest
from msgspec.structs import replace

from orchestrator import ConfigError, Orchestrator, Refused, Reply, read_rollouts
from orchestrator.ledger import files, housekeeping
from support import number_in, sums

DUMPS = Path(__file__).with_name("formats")


async def model(messages):
    if (number := number_in(messages)) == 2:
        raise Refused("no")
    return Reply(str(number + 1), prompt_ids=[1, 2], completion_ids=[3], logprobs=[-0.25])


def receiver(event):
    raise Refused("no")


def sweep(out):
    job = {"sweep": {"graders.0.weight": [1, 2]}, "feedback": receiver, "max_failure_rate": 1}
    return Orchestrator(out=out, tasks=sums(3), policy=model, graders=[{"type": "numeric"}], **job)


def training(out):
    return Orchestrator(out=out, tasks=sums(2), policy=model, graders="numeric", rollouts_per_task=2)


def restore(name, out):
    out.mkdir()
    with contextlib.closing(sqlite3.connect(out / files.LEDGER)) as db:
        db.executescript((DUMPS / f"{name}.sql").read_text(encoding="utf-8"))


def layout(out):
    with files.reading(out) as db:
        names = db.execute(
            "SELECT name FROM sqlite_master WHERE name NOT LIKE 'sqlite%' ORDER BY 1"
        ).fetchall()
        columns = {name: db.execute(f"PRAGMA table_info({name})").fetchall() for (name,) in names}
        return db.execute("PRAGMA user_version").fetchone(), columns


def test_every_format_has_its_dumps():
    wanted = {f"{number + 1}-{kind}" for number in range(files.FORMAT) for kind in ("sweep", "training")}
    assert wanted <= {path.stem for path in DUMPS.iterdir()}


def test_a_dry_run_can_copy_the_results_of_format_1(out, tmp_path):
    restore("1-sweep", out)
    housekeeping.copy_results(out, tmp_path / "copy")
    with files.reading(tmp_path / "copy") as db:
        assert db.execute("SELECT count(*) FROM rollouts").fetchone() == (6,)


async def test_a_reader_leaves_format_1_alone_and_a_writer_migrates_it(out, tmp_path):
    restore("1-sweep", out)
    before, rollouts = (out / files.LEDGER).read_bytes(), list(read_rollouts(out))
    assert (out / files.LEDGER).read_bytes() == before
    with files.writing(out):
        pass
    await sweep(tmp_path / "new").run()
    assert layout(out) == layout(tmp_path / "new") and layout(out)[0] == (files.FORMAT,)
    assert list(read_rollouts(out)) == rollouts


async def test_a_sweep_of_format_1_is_read_and_resumed(out):
    restore("1-sweep", out)
    rollouts = list(read_rollouts(out))
    assert [rollout.reward for rollout in rollouts] == [1, 2, 1, 2, None, None]
    assert (rollouts[0].trajectory.tokens[0].logprobs, rollouts[-1].error.kind) == ([-0.25], "refused")
    summary = await sweep(out).run()
    assert (summary.scored, summary.failed, summary.feedback["receiver"].dead) == (4, 2, 10)
    # Format 1's first release had older rules for answers, so a resume grades again and keeps the old scores.
    resumed = list(read_rollouts(out))
    assert [replace(rollout, earlier=[]) for rollout in resumed] == rollouts
    assert [rollout.earlier[0].reward for rollout in resumed[:4]] == [1, 2, 1, 2]


async def test_a_sweep_of_format_2_is_read_and_resumed(out, tmp_path):
    restore("2-sweep", out)
    rollouts = list(read_rollouts(out))
    assert [rollout.reward for rollout in rollouts] == [1, 2, 1, 2, None, None]
    assert (rollouts[0].trajectory.tokens[0].logprobs, rollouts[-1].error.kind) == ([-0.25], "refused")
    summary = await sweep(out).run()
    assert (summary.scored, summary.failed, summary.feedback["receiver"].dead) == (4, 2, 10)
    assert [replace(rollout, earlier=[]) for rollout in read_rollouts(out)] == rollouts
    await sweep(tmp_path / "new").run()
    assert layout(out) == layout(tmp_path / "new")


def test_the_pictures_branches_and_roles_of_format_2_are_read(out):
    restore("2-agent", out)
    (rollout,) = read_rollouts(out)
    main = rollout.trajectory
    assert (rollout.reward, main.role, main.completion) == (1, "assistant", "1")
    assert main.messages[0]["content"][0]["image_url"]["url"].startswith("data:image/png;base64,iVBOR")
    assert [record.prompt_ids for record in main.tokens] == [[1, 6], [1, 2]]
    assert [branch.messages[0]["content"] for branch in main.branches] == ["Aside: 7"]
    assert (main.others["user"].trained, main.others["user"].messages[0]["content"]) == (False, "Say 5.")


@pytest.mark.parametrize("dump", ["1-training", "2-training"])
async def test_a_training_run_repeats_its_step_and_goes_on(out, dump):
    restore(dump, out)
    async with training(out) as engine:
        first, second = [await engine.collect(1, policy_version=version) for version in (0, 1)]
    assert (first.repeated, second.repeated, first.stats.scored) == (True, False, 2)
    assert first.groups[0].task.id != second.groups[0].task.id


async def test_a_rewind_into_the_batches_of_format_1_starts_afresh_or_is_refused(out):
    restore("1-training", out)
    async with training(out) as engine:
        first, second, third = [await engine.collect(1, policy_version=version) for version in range(3)]
        with pytest.raises(ConfigError, match="did not record its place"):
            await engine.rewind(1)
        assert (await engine.collect(1, policy_version=1)).rollouts == second.rollouts
        for version, abandoned in ((2, third), (0, first)):
            await engine.rewind(version)
            again = await engine.collect(1, policy_version=version)
            assert not again.repeated and again.groups[0].task.id == abandoned.groups[0].task.id
