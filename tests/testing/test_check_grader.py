import asyncio
import itertools
from pathlib import Path

import pytest

from orchestrator import ConfigError, Refused, Score, StopRun, Task, Trajectory, Turn
from orchestrator.testing import check_grader, checking

REWARDS = Path(__file__).parents[2] / "configs/python-grader/rewards.py"


@pytest.fixture(autouse=True)
def no_false_blocking(monkeypatch):
    monkeypatch.setattr(checking, "BLOCKED_S", 60)


def problems(grader, **options):
    with pytest.raises(AssertionError) as raised:
        check_grader(grader, **options)
    return str(raised.value)


@pytest.mark.parametrize(
    "grader",
    [
        "numeric",
        "exact",
        f"{REWARDS}:closeness",
        {"target": f"{REWARDS}:agreement", "group": True, "isolation": "none"},
    ],
)
async def test_the_projects_own_graders_raise_no_alarm(grader):
    assert check_grader(grader) is None


def group(function):
    return {"target": function, "group": True}


def edits(trajectory):
    trajectory.messages.pop()
    return 1


def stops(trajectory):
    raise StopRun("no key")


def spread(trajectories):
    lengths = [len(trajectory.completion) for trajectory in trajectories]
    return [1 / max(lengths)] * len(lengths)


@pytest.mark.parametrize(
    ("grader", "expected"),
    [
        (lambda t: None, "None, not a finite number"),
        (lambda t: float("nan"), "nan, not a finite number"),
        (lambda t: len(t.completion.split()[-1]), "With: an empty reply, a blank reply"),
        (lambda t: t.turns[-1].message, "With: no turn at all"),
        (lambda t: {"done": 1, "max_turns": 0, "context_overflow": 0}[t.stop_reason], "at its token limit"),
        (lambda t: Score(1, turns=[1]), "1 turn rewards for 0 turns"),
        (lambda t: t.task.row["level"], "pass tasks="),
        (lambda t, calls=itertools.count(): next(calls), "the same trajectory scored"),  # noqa: B008
        (edits, "changes the trajectory"),
        (stops, "would stop a run"),
        (group(lambda ts: [1, 1]), "With: a group of one"),
        (group(lambda ts: 1), "must return a list"),
        (group(spread), "With: a group of empty replies"),
        ("choice", "cannot grade the task 'first'"),
    ],
)
def test_each_breach_is_reported(grader, expected):
    assert expected in problems(grader)


def test_several_breaches_are_reported_together_and_each_once():
    def grader(trajectory):
        trajectory.task.row["seen"] = True
        return float(trajectory.completion) > 0

    assert "grader has 2 problems" in problems(grader, replies=["1"])


def test_a_hang_ends_the_check():
    async def hangs(trajectory):
        await asyncio.Event().wait()

    assert "has 1 problem" in problems({"target": hangs, "timeout_s": 0.05})


def test_an_async_grader_that_blocks(monkeypatch):
    now = [0]
    monkeypatch.setattr(checking, "time", type("Clock", (), {"monotonic": lambda: now[0]}))

    async def grader(trajectory):
        now[0] += 100
        return 1

    assert "blocks the event loop" in problems(grader)


def test_a_deliberate_refusal_of_an_odd_reply_is_no_breach():
    def grader(trajectory):
        if not trajectory.completion:
            raise Refused("nothing to grade")
        return 1

    assert check_grader(grader) is None


def test_a_grader_of_state_is_checked_on_your_trajectories():
    messages = [{"role": "assistant", "content": "go"}, {"role": "user", "content": "Won."}]
    played = [Trajectory(task=Task(id="t"), messages=messages, turns=[Turn(message=0, reward=1)], state=[1])]
    assert "trajectories=" in problems(lambda t: t.state[0])
    check_grader(lambda t: t.state[0], trajectories=played)
    check_grader("environment", trajectories=played)
    assert "token limit" in problems(lambda t: sum(turn.reward for turn in t.turns), trajectories=played)


@pytest.mark.parametrize(
    ("grader", "options"), [(lambda: 1, {}), ("missing.py:score", {}), ("exact", {"trajectories": []})]
)
def test_what_cannot_be_checked_is_a_config_error(grader, options):
    with pytest.raises(ConfigError):
        check_grader(grader, **options)
