import asyncio

import pytest

from orchestrator import Orchestrator, RetryLater, Score, Step, StopRun, read_rollouts
from support import adder, sums

pytestmark = pytest.mark.usefixtures("quick_retries")


@pytest.fixture
def grade(out):
    async def grade(graders, **job):
        grade.summary = await Orchestrator(
            out=out, graders=graders, **{"tasks": sums(1), "policy": adder, **job}
        ).run()
        return next(read_rollouts(out))

    return grade


class ThreeSteps:
    def reset(self, task):
        self.rewards = [0.25, None, 1]

    def step(self, reply):
        return Step("More.", self.rewards.pop(0), done=not self.rewards)


async def test_the_reward_is_the_weighted_sum_and_sub_scores_are_kept(grade):
    def style(trajectory):
        return Score(0.5, {"short": True, "polite": 0}, note="fine")

    rollout = await grade(["numeric", {"target": style, "weight": -0.5}, {"type": "exact", "weight": 0}])
    assert (rollout.reward, rollout.turn_rewards) == (0.75, None)
    assert rollout.scores["style"] == Score(0.5, {"short": 1.0, "polite": 0.0}, "fine")
    assert list(rollout.scores) == ["numeric", "style", "exact"]


async def test_metric_weights_replace_a_graders_value(grade):
    grader = {"target": lambda _: Score(99, {"a": 1, "b": 0.5, "c": 7}), "metric_weights": {"a": 2, "b": 1}}
    assert (await grade({**grader, "weight": 2})).reward == 5


async def test_turn_rewards_add_up_to_the_reward_and_are_sent(grade):
    events = []
    graders = [{"type": "environment", "weight": 2}, "numeric", lambda _: Score(1, turns=[0.5, 0.5, 0])]
    rollout = await grade(graders, environment=ThreeSteps, feedback={"target": lambda e: events.append(e)})
    assert (rollout.reward, rollout.turn_rewards) == (4.5, [1.0, 0.5, 3.0])
    assert [event.turn_rewards for event in events] == [None, [1.0, 0.5, 3.0]]


@pytest.mark.parametrize(
    ("result", "settings", "message"),
    [
        (float("nan"), {}, "nan, not a finite number"),
        (float("inf"), {}, "inf, not a finite number"),
        (None, {}, "None, not a finite number"),
        ("1", {}, "of type str"),
        ({"score": 1}, {}, "return Score(value, metrics)"),
        (Score(1, {"m": None}), {}, "the metric 'm'"),
        (Score(1, turns=[1, 1]), {}, "2 turn rewards for 1 turns"),
        (Score(1, {"a": 1}), {"metric_weights": {"b": 1}}, "names 'b'"),
        (1e308, {"weight": 10}, "overflows"),
    ],
)
async def test_one_unusable_score_leaves_the_rollout_without_a_reward(grade, result, settings, message):
    rollout = await grade(["numeric", {"target": lambda _: result, **settings}])
    assert (rollout.status, rollout.reward, rollout.error.stage) == ("failed", None, "grading")
    assert message in rollout.error.message
    assert rollout.scores["numeric"].value == 1


async def test_a_graders_fault_never_costs_a_second_inference(out):
    faults, played = [RetryLater("busy"), StopRun("no credit"), ValueError("bug")], []

    async def policy(messages):
        played.append(messages)
        return "1"

    async def grader(trajectory):
        if faults:
            raise faults.pop(0)
        return len(trajectory.completion)

    engine = Orchestrator(out=out, tasks=sums(1), policy=policy, graders=grader)
    with pytest.raises(StopRun, match="the grader grader: no credit"):
        await engine.run()
    assert (await engine.run()).failed == 1
    assert ((await engine.run(retry_failed=True)).mean_reward, len(played)) == (1, 1)


async def test_a_hanging_async_grader_times_out(grade):
    assert (await grade({"target": lambda _: asyncio.sleep(60), "timeout_s": 0.05})).error.kind == "timeout"


async def test_equal_rewards_get_a_warning(grade):
    await grade("numeric", tasks=sums(5))
    assert "All 5 rewards are 1" in grade.summary.warnings[0]
