import asyncio
import threading

import pytest

from orchestrator import ConfigError, Orchestrator, Refused, RetryLater, Step, StopRun, read_rollouts
from orchestrator.environments import pool
from support import adder, sums, until

pytestmark = pytest.mark.usefixtures("quick_retries")


@pytest.fixture
def game():
    class Game:
        made = []  # noqa: RUF012

        def __init__(self):
            self.made.append(self)
            self.steps, self.closed, self.secret = [], 0, {"resets": 0}

        async def reset(self, task):
            self.task = task
            self.secret["resets"] += 1
            return Step("Go.", reward=100)

        async def step(self, reply):
            self.steps.append(self.task.id)
            return Step("Done.", reward=0.5, done=True)

        async def state(self):
            return self.secret

        async def close(self):
            self.closed += 1

    return Game


def engine(out, environment, tasks=6, **job):
    return Orchestrator(out=out, tasks=sums(tasks), environment=environment, **{"policy": adder, **job})


async def test_sessions_are_reused_within_their_limit_and_each_is_closed_once(out, game):
    summary = await engine(out, {"target": game, "max_sessions": 2}, tasks=30).run()
    assert (summary.scored, summary.mean_reward) == (30, 0.5), "a reset's reward is not a step's"
    assert [session.closed for session in game.made] == [1, 1]


async def test_state_is_a_snapshot_for_graders_and_the_first_observation_joins_the_prompt(out, game):
    await engine(out, game, tasks=3, concurrency=1, graders=lambda t: t.state["resets"]).run()
    rollouts = list(read_rollouts(out))
    assert [(r.reward, r.trajectory.state) for r in rollouts] == [(n, {"resets": n}) for n in (1, 2, 3)]
    assert [m["content"] for m in rollouts[0].trajectory.messages] == [
        "What is 0 + 1?\n\nGo.",
        "The answer is 1",
        "Done.",
    ]


@pytest.mark.parametrize("fault", ["raises", "hangs"])
async def test_after_a_fault_the_session_is_discarded_and_the_episode_played_again(out, game, fault):
    class Flaky(game):
        async def step(self, reply):
            step = await super().step(reply)
            if len(self.made) == 1 and self.task.id == "t1":
                await (asyncio.Event().wait() if fault == "hangs" else asyncio.sleep(1 / 0))
            return step

    assert (await engine(out, {"target": Flaky, "timeout_s": 1}, tasks=3, concurrency=1).run()).scored == 3
    assert [(session.steps, session.closed) for session in game.made] == [
        (["t0", "t1"], 1),
        (["t1", "t2"], 1),
    ]
    assert {len(rollout.trajectory.turns) for rollout in read_rollouts(out)} == {1}


@pytest.mark.parametrize(("error", "plays"), [(KeyError, 3), (Refused, 1)])
async def test_attempts_are_bounded_and_the_broken_trajectory_is_kept(out, game, error, plays):
    class Broken(game):
        async def step(self, reply):
            raise error("boom")

    await engine(out, Broken, tasks=1).run()
    (rollout,) = read_rollouts(out)
    assert (rollout.reward, rollout.error.stage, len(game.made)) == (None, "environment", plays)
    assert (rollout.trajectory.completion, rollout.trajectory.stop_reason) == ("The answer is 1", None)


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (("obs", 1, True), "returned tuple"),
        (Step(reward=float("nan"), done=True), "reward nan"),
        (Step(reward="1", done=True), "reward '1'"),
        (Step({"a": 1}), "observation of type dict"),
        (Step(done=True), "no step gave a reward"),
    ],
)
async def test_a_step_that_cannot_be_scored_is_a_failure_and_not_a_zero(out, game, step, message):
    class Odd(game):
        async def step(self, reply):
            return step

    summary = await engine(out, Odd, tasks=1).run()
    assert (summary.mean_reward, message in summary.failures[0].example) == (None, True)


async def test_an_idle_session_that_is_unhealthy_is_replaced(out, game, monkeypatch):
    monkeypatch.setattr(pool, "CHECK_AFTER_IDLE_S", 0)

    class Ageing(game):
        async def healthy(self):
            return len(self.steps) < 2

    assert (await engine(out, Ageing, concurrency=1).run()).scored == 6
    assert [(len(session.steps), session.closed) for session in game.made] == [(2, 1)] * 3


async def test_blocking_sessions_run_side_by_side_each_on_its_own_thread(out):
    barrier, threads = threading.Barrier(50, timeout=60), []

    class Blocking:
        def __init__(self):
            threads.append(seen := {threading.get_ident()})
            self.note = lambda: seen.add(threading.get_ident())

        def reset(self, task):
            self.note()

        def step(self, reply):
            self.note()
            barrier.wait()
            return Step(reward=1, done=True)

        def close(self):
            self.note()

    assert (await engine(out, Blocking, tasks=50, concurrency=50).run()).scored == 50
    assert [len(seen) for seen in threads] == [1] * 50


async def test_sessions_are_closed_when_the_run_is_cancelled(out, game):
    waiting = []

    async def hangs(messages):
        waiting.append(messages)
        await asyncio.Event().wait()

    run = asyncio.create_task(engine(out, game, policy=hangs).run())
    await until(lambda: len(waiting) == 6)
    run.cancel()
    await asyncio.wait([run])
    assert ([session.closed for session in game.made], list(read_rollouts(out))) == ([1] * 6, [])


async def test_a_close_that_hangs_does_not_hang_the_run(out, game, monkeypatch):
    monkeypatch.setattr(pool, "CLOSE_TIMEOUT_S", 0.05)

    class Sticky(game):
        async def close(self):
            await asyncio.Event().wait()

    assert (await engine(out, Sticky).run()).ok


@pytest.mark.parametrize(
    ("error", "message"), [(OSError, "cannot create Down"), (RetryLater, "no session for")]
)
async def test_an_environment_that_cannot_open_stops_the_run_and_spoils_no_task(out, game, error, message):
    class Down(game):
        def __init__(self):
            raise error("no licence")

    with pytest.raises(StopRun, match=f"{message}.*no licence"):
        await engine(out, {"target": Down, "outage_s": 0.1}).run()
    assert list(read_rollouts(out)) == []


async def test_a_wrong_kind_of_object_is_refused_at_once(out, game):
    with pytest.raises(ConfigError, match="not an instance"):
        await engine(out, game()).run()
    with pytest.raises(ConfigError, match=r"needs the methods reset\(task\)"):
        await engine(out, dict).run()


@pytest.mark.parametrize("opens", [["stuck", "refused"], ["refused", "refused", "stuck"]])
async def test_a_stuck_opener_does_not_keep_others_from_asking_again(out, game, opens, monkeypatch):
    monkeypatch.setattr(pool, "STUCK_AFTER_S", 0.05 if opens[-1] == "stuck" else 3600)
    monkeypatch.setattr(pool, "LONGEST_IDLE_S", 0.5)
    monkeypatch.setattr(pool, "CLOSE_TIMEOUT_S", 0.05)
    script = iter(opens)

    async def make():
        if (fate := next(script, None)) == "stuck":
            await asyncio.Event().wait()
        if fate == "refused":
            raise RetryLater("busy")
        return game()

    assert (await engine(out, {"target": make, "timeout_s": 3600}, tasks=2, concurrency=2).run()).scored == 2


async def test_a_messages_data_reaches_a_python_policy_as_it_was_and_is_not_stored(out):
    lock, seen = threading.Lock(), []

    class Board:
        def reset(self, task):
            self.cells = {(0, 0)}
            return [{"role": "user", "content": "one", "data": self.cells}]

        def step(self, reply):
            self.cells.add((len(self.cells), 0))
            return Step([{"role": "user", "content": "two", "data": lock}], 1, done=len(self.cells) == 3)

    def policy(messages):
        seen[:] = [message["data"] for message in messages if "data" in message]
        return "go"

    await engine(out, Board, tasks=1, policy=policy).run()
    assert seen == [{(0, 0)}, lock]
    assert not any("data" in message for message in next(read_rollouts(out)).trajectory.messages)
