"""Real PPO learns from our episodes: behind a policy server on Ray 2.38, and behind RLlink on current Ray."""

import asyncio
import contextlib
import json
import os
import random
import re
import subprocess
import tempfile
import time
from pathlib import Path
from statistics import mean

import numpy as np
import psutil
import pytest

from orchestrator import Orchestrator, Refused, Step, StopRun, read_rollouts
from orchestrator.rllib.network import Network
from orchestrator.rllib.trainer_config import activations_in
from support import ROOT, until, unused_port

pytestmark = pytest.mark.timeout(900)

TWO = {"type": "discrete", "n": 2}


class Trainers:
    def __init__(self, folder, ports):
        self.folder, self.ports = folder, ports

    @property
    def log(self):
        return (self.folder / "log").read_text()

    def returns(self):
        """As the example's trainer reports them. Other threads may write on the same line."""
        return [float(found) for found in re.findall(r"mean return (\d+\.\d)", self.log)]

    def learnt(self):
        path = self.folder / "learnt.jsonl"
        return [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []


@contextlib.contextmanager
def trainers(release, example, servers):
    python = ROOT / ".peers/rllib" / release / "bin/python"
    if not python.exists():
        pytest.fail(f"{python} is missing. Run: .ci/peers rllib")
    # Not pytest's folder, which is too deep for the sockets that Ray puts in it.
    with tempfile.TemporaryDirectory(prefix="ray", dir="/tmp", ignore_cleanup_errors=True) as folder:
        ports = set()
        while len(ports) < servers:
            ports.add(unused_port())
        running = Trainers(Path(folder), list(ports))
        # Without this file and these settings, Ray calls cloud metadata services and its statistics host.
        (running.folder / "ray_bootstrap_config.yaml").write_text("{}")
        settings = {
            "HOME": folder,
            "RAY_TMPDIR": folder,
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_USAGE_STATS_REPORT_URL": f"http://127.0.0.1:{unused_port()}",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "OMP_NUM_THREADS": "1",
            "PYTHONDONTWRITEBYTECODE": "",  # without bytecode, Ray's agents may start too slowly for it
        }
        program = Path(__file__).with_name(f"rllib_{release}_trainers.py")
        command = [python, program, ROOT / "configs" / example / "trainer.py", *map(str, running.ports)]
        with (running.folder / "log").open("w") as log:
            process = psutil.Popen(
                command,
                cwd=folder,
                env=os.environ | settings,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )
        try:
            while not re.search(r"^ready", running.log, re.MULTILINE):
                assert process.poll() is None, running.log[-2000:]
                time.sleep(0.2)
            yield running
        finally:
            family = [process, *process.children(recursive=True)] if process.poll() is None else []
            for member in family:
                with contextlib.suppress(psutil.NoSuchProcess):
                    member.kill()
            process.wait()


@pytest.fixture(scope="module")
def old():
    with trainers("old", "rllib-agents", 3) as running:
        yield running


@pytest.fixture(scope="module")
def current():
    with trainers("current", "rllib", 3) as running:
        yield running


def show(observation):
    return [{"role": "user", "content": "", "data": observation}]


async def play(out, environment, policy, rollouts=1, **job):
    """The rollouts, in the order in which they were started."""
    job = {"concurrency": 8, "max_failure_rate": 1, "rollouts_per_task": rollouts, **job}
    await Orchestrator(out=out, tasks=[{"id": "t"}], environment=environment, policy=policy, **job).run()
    return sorted(read_rollouts(out), key=lambda rollout: rollout.sample)


def ends(rollouts):
    """The mean reward of the first tenth, and of the last."""
    rewards, tenth = [rollout.reward for rollout in rollouts], len(rollouts) // 10
    print(f"return from {mean(rewards[:tenth]):.2f} to {mean(rewards[-tenth:]):.2f}")
    return mean(rewards[:tenth]), mean(rewards[-tenth:])


async def example(name, out, **policy):
    overrides = {f"policy.{key}": value for key, value in policy.items()}
    job = ROOT / "configs" / name / "job.yaml"
    assert (await Orchestrator.from_config(job, out=out, overrides=overrides).run()).failed == 0
    return ends(sorted(read_rollouts(out), key=lambda rollout: rollout.sample))


class Cue:
    """Four rounds in which repeating the cue earns `pay`."""

    def __init__(self, pay=1.0, breaks=False):
        self.pay, self.breaks = pay, breaks

    async def reset(self, task):
        self.round = 0
        return Step(self.show())

    async def step(self, reply):
        self.round += 1
        if self.breaks and self.round == 3:
            raise Refused("broken")
        reward = self.pay * (reply.action == self.cue)
        return Step(self.show(), reward, self.round == 4)

    def show(self):
        self.cue = random.randrange(2)
        return show({"cue": [self.cue], "extra": ([[0.1, 0]], [0, 1])})


def cue_policy(old, **settings):
    extra = [
        {"type": "box", "shape": [1, 2], "low": 0, "high": 0.1},
        {"type": "multi_binary", "n": 2},
    ]
    cue = {"type": "box", "shape": [1], "low": 0, "high": 1, "dtype": "int64"}
    seen = {"type": "dict", "spaces": {"cue": cue, "extra": {"type": "tuple", "spaces": extra}}}
    url = f"http://127.0.0.1:{old.ports[1]}"
    return {"type": "rllib", "url": url, "observation_space": seen, "action_space": TWO, **settings}


async def test_a_policy_server_teaches_the_two_agents_of_the_example(old, out):
    first, last = await example("rllib-agents", out, url=f"http://127.0.0.1:{old.ports[0]}")
    assert last > first + 1.2, old.returns()
    assert old.returns()[-1] > old.returns()[0] + 1


async def test_a_policy_server_teaches_one_agent_with_a_nested_observation(old, out):
    first, last = ends(await play(out, Cue, cue_policy(old), 200))
    assert last > first + 0.8


async def test_only_whole_training_episodes_are_learnt_from_and_logged_actions_are_ours(old, tmp_path):
    def cue(pay, **args):
        return {"type": "python", "target": Cue, "args": {"pay": pay, **args}}

    repeat = cue_policy(old, target=lambda observation: observation["cue"][0])
    broken = await play(tmp_path / "broken", cue(7, breaks=True), repeat, 30)
    watched = await play(tmp_path / "watched", cue(8), repeat | {"training": False}, 30)
    (shown,) = await play(tmp_path / "shown", cue(9), repeat)
    assert {r.reward for r in broken} == {None} and {r.reward for r in watched} == {32}

    await until(lambda: any(9 in batch["rewards"] for batch in old.learnt()))
    (batch,) = [batch for batch in old.learnt() if max(batch["rewards"]) > 1]
    assert batch["rewards"] == [9] * 4 and batch["terminateds"] == [False, False, False, True]
    assert batch["actions"] == [int(m["content"]) for m in shown.trajectory.messages[1::2]]


async def test_a_policy_server_learns_from_graders_and_not_from_what_they_fail_on(old, out):
    verdicts = iter([-1, None, -2, None, -3])

    async def judge(trajectory):
        if (verdict := next(verdicts)) is None:
            raise Refused("no verdict")
        return 100 * verdict

    environment = {"type": "python", "target": Cue, "args": {"pay": -1}}
    graders = [{"type": "environment", "weight": 2}, {"type": "python", "target": judge}]
    repeat = cue_policy(old, target=lambda observation: observation["cue"][0])
    rollouts = await play(out, environment, repeat, 5, graders=graders)
    assert sorted(r.reward for r in rollouts if r.error is None) == [-308, -208, -108]

    def learnt():
        return sorted(batch["rewards"] for batch in old.learnt() if -2 in batch["rewards"])

    await until(lambda: len(learnt()) >= 3)
    assert learnt() == [[-2, -2, -2, last] for last in (-302, -202, -102)]


class Turns:
    """`a` and `b` move in turn, and are paid while the other is to move. `a` is done first."""

    def __init__(self, base):
        self.base = base

    async def reset(self, task):
        self.script = iter(
            [
                ({"b": [2]}, {"a": 1}, {}),
                ({"a": [3]}, {"a": 2, "b": 10}, {}),
                ({"a": [5], "b": [4]}, {"a": 4, "b": 20}, {"a": True}),
                ({"b": [6]}, {"a": 8, "b": 40}, {"b": True}),
            ]
        )
        return Step(show({"a": [1]}))

    async def step(self, reply):
        seen, rewards, dones = next(self.script)
        rewards = {agent: self.base * reward for agent, reward in rewards.items()}
        return Step(
            show(seen), sum(rewards.values()), "b" in dones, info={"rewards": rewards, "dones": dones}
        )


async def test_each_agent_is_credited_with_its_own_rewards(old, tmp_path):
    pedals = {"type": "box", "shape": [2], "low": 0, "high": 5}
    mixed = {"type": "dict", "spaces": {"gear": {"type": "discrete", "n": 3}, "pedals": pedals}}
    policy = {
        "type": "rllib",
        "url": f"http://127.0.0.1:{old.ports[2]}",
        "observation_space": {"type": "box", "shape": [1], "low": 0, "high": 100},
        "agents": {"a": {"action_space": TWO}, "b": {"action_space": mixed}},
    }
    for base, training in ((-1, False), (1, True)):
        environment = {"type": "python", "target": Turns, "args": {"base": base}}
        (rollout,) = await play(tmp_path / str(base), environment, policy | {"training": training})
        assert rollout.reward == 85 * base

    def learnt():
        return [batch for batch in old.learnt() if batch["agent"] in ("a", "b")]

    await until(lambda: len(learnt()) >= 2)
    assert [(b["agent"], b["obs"], b["new_obs"], b["rewards"], b["terminateds"]) for b in learnt()] == [
        ("a", [[1], [3]], [[3], [5]], [3, 12], [False, True]),
        ("b", [[2], [4]], [[4], [6]], [30, 40], [False, True]),
    ]


async def test_a_job_that_misstates_the_space_stops_with_the_cause(old, out):
    """The last use of this server, which it leaves dead."""

    class Wrong:
        async def reset(self, task):
            return Step(show(1))

        async def step(self, reply):
            raise AssertionError

    with pytest.raises(StopRun, match=r"inference thread .* has died.* spaces"):
        await play(out, Wrong, cue_policy(old, observation_space=TWO, timeout_s=3), rollout_attempts=20)


async def test_rllink_teaches_the_example_to_balance(current, out):
    first, last = await example("rllib", out, port=current.ports[0])
    assert last > first + 30, current.returns()
    assert current.returns()[-1] > current.returns()[0] + 30


class Dial:
    """Turn the dial to 8. Every fifth episode breaks off after a reward that no whole one has."""

    episodes = 0

    async def reset(self, task):
        Dial.episodes += 1
        self.number, self.round = Dial.episodes, 0
        return Step(show([1, 0]))

    async def step(self, reply):
        await asyncio.sleep(0)
        self.round += 1
        if self.number % 5 == 0 and self.round == 2:
            raise Refused("broken")
        reward = 1000 if self.number % 5 == 0 else -abs(float(reply.action[0]) - 8) / 4
        over = self.round == 2
        return Step(show([1, self.round]), reward, over and self.number % 2, over and not self.number % 2)


def dial_policy(current):
    return {
        "type": "rllink",
        "port": current.ports[1],
        "observation_space": {"type": "box", "shape": [2]},
        "action_space": {"type": "box", "shape": [1], "low": 0, "high": 10},
        "batch_steps": 200,
    }


async def test_rllink_teaches_a_continuous_action_from_exactly_the_whole_episodes(current, out):
    scored = [
        rollout for rollout in await play(out, Dial, dial_policy(current), 1300) if rollout.error is None
    ]
    first, last = ends(scored)
    assert len(scored) == 1040 and last > first + 0.5
    assert scored[-1].trajectory.turns[-1].policy_version >= 5

    await until(lambda: len(current.learnt()) >= len(scored))
    learnt = current.learnt()
    ours = sorted(
        ([t.reward for t in r.trajectory.turns], r.trajectory.stop_reason == "done") for r in scored
    )
    assert sorted((episode["rewards"], episode["terminated"]) for episode in learnt) == ours
    for episode in learnt:
        assert episode["obs"] == [[1, 0], [1, 1], [1, 2]] and episode["truncated"] != episode["terminated"]
        assert episode["logp"] == pytest.approx(episode["true_logp"], abs=1e-3)
        assert episode["rewards"] == pytest.approx([-abs(a - 8) / 4 for (a,) in episode["taken"]], abs=1e-5)


async def test_a_second_client_trains_with_a_function_of_its_own(current, out):
    def choose(weights, observation):
        assert weights["pi.net.mlp.0.bias"].shape == (2,)
        return {"action": [8], "action_dist_inputs": [8, 0], "action_logp": -0.919}

    rollouts = await play(out, Dial, dial_policy(current) | {"target": choose, "outage_s": 300}, 300)
    versions = [turn.policy_version for rollout in rollouts for turn in rollout.trajectory.turns]
    assert {rollout.reward for rollout in rollouts} == {0, None} and max(versions) > min(versions)


async def test_a_wrong_activation_stops_the_run(current, out):
    with pytest.raises(StopRun, match="Set activation to tanh"):
        await play(out, Dial, dial_policy(current) | {"activation": "relu", "outage_s": 300})


async def test_a_config_with_a_lambda_stops_the_run_with_the_cause(current, out):
    with pytest.raises(StopRun, match="cannot be pickled"):
        await play(out, Dial, dial_policy(current) | {"port": current.ports[2], "timeout_s": 10})
    assert "Can't pickle <function <lambda>" in current.log


async def test_rllink_learns_the_rewards_that_graders_gave(current, out):
    async def judge(trajectory):
        return 5000.0

    policy = dial_policy(current) | {"outage_s": 300}
    graders = [{"type": "environment"}, {"type": "python", "target": judge}]
    rollouts = await play(out, Dial, policy, 250, graders=graders)
    ours = sorted(rollout.turn_rewards for rollout in rollouts if rollout.error is None)

    def learnt():
        return sorted(episode["rewards"] for episode in current.learnt() if episode["rewards"][-1] > 4000)

    await until(lambda: len(learnt()) >= 100)  # the rest may be short of a batch
    assert len(ours) == 200 and all(rewards in ours for rewards in learnt())


@pytest.mark.parametrize("name", ["default", "shared", "normed", "clipped", "free"])
def test_the_built_in_network_computes_what_rllib_does(current, name):
    real = json.loads((current.folder / "networks.json").read_text())[name]
    weights = {key: np.array(value, np.float32) for key, value in real["weights"].items()}
    (_, activation), (_, head_activation) = activations_in(bytes.fromhex(real["config"]))
    network = Network(weights, activation, head_activation, gaussian=real["gaussian"])
    ours = [network(np.array(observation)) for observation in real["observations"]]
    np.testing.assert_allclose(ours, real["outputs"], rtol=1e-4, atol=1e-4)
