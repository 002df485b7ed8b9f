import json
import signal

import pytest

from orchestrator.testing import SimulatedModel, SimulatedReceiver
from support import sums, wait_until

GRADERS = """
import asyncio, os

async def half(trajectory):
    with open("graded", "a") as file:
        print(trajectory.task.id, file=file)
    while trajectory.task.id == "t2" and os.path.exists("hold"):
        await asyncio.sleep(0.01)
    return 0.5
"""
HALF = {"type": "python", "target": "graders.py:half"}


@pytest.fixture
def receiver(cli):
    """After a finished run of four rollouts, whose model is gone."""
    (cli.folder / "graders.py").write_text(GRADERS)
    with SimulatedReceiver() as receiver:
        sinks = [{"type": "webhook", "url": receiver.url}]
        with SimulatedModel() as model:
            receiver.job = {"policy": {"base_url": model.base_url, "model": "m"}, "feedback": sinks}
            cli.job(sums(4), **receiver.job)
            cli.run()
        (cli.folder / "new.yaml").write_text(json.dumps({"graders": [HALF], "feedback": sinks}))
        receiver.events.clear()
        yield receiver


def test_a_regrade_keeps_the_earlier_scores_and_sends_feedback_only_when_asked(cli, receiver):
    shown = cli("regrade", "run", "new.yaml").stdout
    assert "mean 0.500 over 4 scored" in shown and "mean 1.000 over 4 scored, before regrade 1" in shown
    cli.job(graders=[HALF], **receiver.job)
    cli.run()
    assert receiver.events == []
    cli("regrade", "run", "new.yaml", "--feedback", "--set", "graders.0.weight=4")
    assert [event["reward"] for event in receiver.events if event["event"] == "reward"] == [2] * 4
    for row in cli.rows():
        assert (row["reward"], [old["reward"] for old in row["earlier_scores"]]) == (2, [1, 0.5])
        assert list(row["earlier_scores"][0]["scores"]) == ["numeric"]


def test_an_interrupted_regrade_goes_on_where_it_stopped(cli, receiver):
    (cli.folder / "hold").touch()
    process = cli.start("regrade", "run", "new.yaml")
    wait_until(lambda: [row["reward"] for row in cli.rows()] == [0.5] * 3)
    process.send_signal(signal.SIGKILL)
    process.wait()
    (cli.folder / "hold").unlink()
    cli("regrade", "run", "new.yaml")
    assert sorted((cli.folder / "graded").read_text().split()) == ["t0", "t1", "t2", "t2", "t3"]
    assert [(row["reward"], len(row["earlier_scores"])) for row in cli.rows()] == [(0.5, 1)] * 4
    assert receiver.events == []


@pytest.mark.parametrize("grader", ["{type: choice}", "{type: python, target: 'graders.py:missing'}"])
def test_graders_that_cannot_work_change_nothing(cli, receiver, grader):
    cli("regrade", "run", "new.yaml", "--set", f"graders=[{grader}]", status=2)
    assert [(row["reward"], row["earlier_scores"]) for row in cli.rows()] == [(1, [])] * 4
