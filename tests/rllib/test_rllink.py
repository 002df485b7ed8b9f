import asyncio
import contextlib
import math
import os
import pickle
from types import SimpleNamespace

import numpy as np
import pytest

from orchestrator import Refused, Step, StopRun, Task, Trajectory, read_rollouts
from orchestrator.calls.throttle import Throttle
from orchestrator.calls.version_gate import PolicyVersionGate
from orchestrator.policies.base import Episode
from orchestrator.policies.guarded import GuardedPolicy
from orchestrator.rllib import frames
from orchestrator.rllib.config import RLlinkConfig
from support import until
from support.graders import resources
from support.rllib import WALK, actions, always, engine, framed, packed, play, show


def data(episode):
    columns = {key: episode[key] for key in ("observations", "actions", "rewards")}
    return {key: column["data"] for key, column in (columns | episode["extra_model_outputs"]).items()}


def state(**weights):
    return framed({"type": "SET_STATE", "state": {"rl_module": weights}})


async def test_an_episode_is_reported_whole_even_if_it_does_not_fill_a_batch(trainer, out):
    await play(out, trainer.policy())
    (episode,) = trainer.episodes
    assert data(episode) == {
        "observations": [[0], [1], [2], [3]],
        "actions": [0, 0, 0],
        "rewards": [0.5, 0, 2],
        "action_dist_inputs": [[100, 0]] * 3,
        "action_logp": [0, 0, 0],
    }
    assert (episode["is_terminated"], episode["is_truncated"], episode["t"]) == (True, False, 3)


async def test_an_episode_that_was_cut_short_is_truncated(trainer, out):
    await play(out, trainer.policy(), max_turns=2)
    (episode,) = trainer.episodes
    assert data(episode)["observations"] == [[0], [1], [2]]
    assert (episode["is_terminated"], episode["is_truncated"]) == (False, True)


async def test_the_last_observation_stands_in_for_a_missing_terminal_one(trainer, out):
    await play(out, trainer.policy(), [*WALK[:2], Step(None, 1, True)])
    assert data(trainer.episodes[0])["observations"] == [[0], [1], [1]]


async def test_each_batch_is_played_with_the_weights_that_the_last_one_led_to(trainer, out):
    trainer.batch_steps = 6
    rollouts = await play(out, trainer.policy(batch_steps=6), rollouts=7, concurrency=1)
    assert [len(batch) for batch in trainer.batches] == [2, 2, 2, 1]
    assert ["".join(actions(r)) for r in rollouts] == ["000", "000", "111", "111", "000", "000", "111"]
    assert [r.trajectory.turns[0].policy_version for r in rollouts] == [0, 0, 1, 1, 2, 2, 3]


@pytest.mark.parametrize("wait", [True, False])
async def test_every_concurrent_episode_is_reported_once(trainer, out, wait, monkeypatch):
    monkeypatch.setattr("orchestrator.rllib.link.MESSAGE_BYTES", 3000)
    trainer.batch_steps = 20
    await play(out, trainer.policy(batch_steps=20, wait_for_update=wait), rollouts=100)
    assert len(trainer.episodes) == len({episode["id_"] for episode in trainer.episodes}) == 100
    assert max(map(len, trainer.batches)) <= 3


async def test_play_goes_on_while_a_batch_is_sent_but_only_so_far(trainer, out):
    release, started = asyncio.Event(), []

    async def slow(message):
        if message["type"] == "EPISODES":
            await release.wait()

    async def first():
        started.append(1)
        await until(lambda: len(started) == 1 or trainer.batches)
        return WALK[0]

    trainer.meddle = slow
    policy = trainer.policy(batch_steps=3, wait_for_update=False)
    task = asyncio.create_task(play(out, policy, [first, *WALK[1:]], rollouts=9, concurrency=1))
    await until(lambda: len(started) == 6)
    await asyncio.sleep(0.1)
    assert len(started) == 6  # one in transit, four waiting, and one that is held
    release.set()
    await task
    assert len(trainer.episodes) == 9 and trainer.messages.count("GET_STATE") == 1


@contextlib.asynccontextmanager
async def actor(policy, weights=None):
    config, shared = RLlinkConfig(**policy), resources()
    guarded = GuardedPolicy(config, shared, Throttle(config, shared.telemetry.stage("policy"), 1), weights)

    async def act():
        episode = Episode(Trajectory(task=Task(id=""), messages=show([0])))
        return (await guarded.generate([], [], episode)).action, episode.policy_version

    async with shared.background, contextlib.aclosing(guarded):
        yield act


async def test_weights_are_refreshed_on_an_interval(trainer):
    async with actor(trainer.policy(refresh_s=0.01)) as act:
        assert await act() == (0, 0)
        trainer.train()
        while await act() != (1, 1):
            await asyncio.sleep(0.005)


async def test_weights_are_refreshed_when_a_new_policy_version_is_stated_and_not_before(trainer):
    stated = PolicyVersionGate()
    async with actor(trainer.policy(), stated) as act:
        assert await act() == (0, 0)
        trainer.train()
        assert await act() == (0, 0)
        stated.version = 7
        assert await act() == await act() == (1, 7)
    assert trainer.messages.count("GET_STATE") == 2


async def test_with_training_off_nothing_is_reported(trainer, out):
    rollouts = await play(out, trainer.policy(training=False, batch_steps=1), rollouts=3)
    assert "EPISODES" not in trainer.messages and [rollout.reward for rollout in rollouts] == [2.5] * 3


async def test_a_function_stands_in_for_the_network(trainer, out):
    trainer.weights = {"mine": [0, 0]}
    await play(out, trainer.policy(target=lambda weights, observation: weights["mine"] + observation))
    sent = data(trainer.episodes[0])
    assert sent["action_dist_inputs"] == [[0, 0], [1, 1], [2, 2]]
    assert sent["action_logp"] == pytest.approx([math.log(0.5)] * 3)


async def test_a_function_may_choose_the_action_itself(trainer, out):
    async def choose(weights, observation):
        return {"action": {"level": observation}, "q": [1, 2]}

    space = {"type": "dict", "spaces": {"level": {"type": "box", "shape": [1]}}}
    (rollout,) = await play(out, trainer.policy(target=choose, action_space=space), max_turns=1)
    sent = data(trainer.episodes[0])
    assert (sent["actions"], sent["q"], actions(rollout)) == ([{"level": [0]}], [[1, 2]], ['{"level":[0.0]}'])


@pytest.mark.parametrize(
    ("steps", "function", "words"),
    [
        ([*WALK[:2], Refused("broken")], None, "broken"),
        ([*WALK[:2], Step(show([-1]), 1, True)], None, "observation[0] is -1"),
        ([*WALK[:2], Step(None, 1, truncated=True)], None, "no observation"),
        ([*WALK[:1], Step(show([1]), done=True)], None, "no step gave a reward"),
        (WALK, lambda w, o: [1, 2, 3], "shape [3], not [2]"),
        (WALK, lambda w, o: [1e39, 0], "finite"),
        (WALK, lambda w, o: None, "finite numbers"),
        (WALK, lambda w, o: {"logits": [1, 2]}, 'not a dict with an "action"'),
        (WALK, lambda w, o: {"action": 2}, "action is 2"),
        (WALK, lambda w, o: {"action": 1, "q": [0] * int(o[0])}, "and earlier {'q': [0]}"),
    ],
)
async def test_nothing_of_a_failed_episode_is_reported(trainer, out, steps, function, words):
    (rollout,) = await play(out, trainer.policy(target=function), steps)
    assert words in rollout.error.message and trainer.episodes == []


async def test_nothing_of_a_cancelled_episode_is_reported(trainer, out):
    reached = asyncio.Event()

    async def hang():
        reached.set()
        await asyncio.Event().wait()

    running = engine(out, trainer.policy(batch_steps=1), [*WALK[:2], hang])
    task = asyncio.create_task(running.run())
    await reached.wait()
    await running.cancel("default/t/0")
    assert (await task).cancelled == 1 and trainer.episodes == []


async def test_an_episode_too_large_for_a_message_fails(trainer, out, monkeypatch):
    monkeypatch.setattr(frames, "MAX_EPISODE_BYTES", 100)
    (rollout,) = await play(out, trainer.policy())
    assert "Lower max_turns" in rollout.error.message and trainer.episodes == []


def test_lengths_that_disagree_are_never_encoded():
    with pytest.raises(ValueError, match="2 observations, 1 actions and 0 rewards"):
        frames.episode([0, 0], [1], [], [{}], terminated=True)


def hang_up_once(trainer, breaks_at):
    left = [b""]
    trainer.meddle = lambda message: (
        left.pop() if left and message["type"] == breaks_at and "GET_STATE" in trainer.messages else None
    )


async def test_a_batch_that_had_not_left_is_sent_again(trainer, out):
    trainer.batch_steps = 3
    hang_up_once(trainer, "PING")
    rollouts = await play(out, trainer.policy(batch_steps=3), rollouts=3, concurrency=1)
    assert len(trainer.episodes) == 3 and [rollout.reward for rollout in rollouts] == [2.5] * 3


async def test_a_batch_that_had_left_only_in_part_is_sent_again(trainer, out):
    serve, size = trainer._serve, 2**20

    async def hang_up_within_the_batch(reader, writer):
        trainer._serve, read = serve, reader.readexactly

        async def read_unless_large(count):
            if count > size:
                raise ConnectionResetError
            return await read(count)

        reader.readexactly = read_unless_large
        await serve(reader, writer)

    trainer._serve, trainer.batch_steps = hang_up_within_the_batch, 3
    policy = trainer.policy(batch_steps=3, target=lambda w, o: {"action": 0, "q": np.zeros(2 * size)})
    await play(out, policy, rollouts=2, concurrency=1)
    assert len({episode["id_"] for episode in trainer.episodes}) == len(trainer.episodes) == 2


@pytest.mark.parametrize(("choice", "arrivals"), [("resend", 4), ("drop", 3)])
@pytest.mark.parametrize("chosen_in_advance", [True, False])
async def test_only_the_user_settles_an_unacknowledged_batch(
    trainer, out, choice, arrivals, chosen_in_advance
):
    trainer.batch_steps = 3
    hang_up_once(trainer, "EPISODES")
    for _ in range(0 if chosen_in_advance else 2):
        with pytest.raises(StopRun, match=r"1 episodes .* not acknowledged.* policy.unacknowledged"):
            await play(out, trainer.policy(batch_steps=3), rollouts=3, concurrency=1)
        assert len(trainer.episodes) == 1
    await play(out, trainer.policy(batch_steps=3, unacknowledged=choice), rollouts=3, concurrency=1)
    assert (len(trainer.episodes), len({episode["id_"] for episode in trainer.episodes})) == (arrivals, 3)
    assert not list(out.rglob("*.un*"))


async def test_a_batch_is_not_repeated_after_a_kill(trainer, cli):
    trainer.meddle = lambda message: asyncio.Event().wait() if message["type"] == "EPISODES" else None
    trainer.weights = always(0, inputs=4)
    policy = trainer.policy(batch_steps=1, observation_space={"type": "box", "shape": [4]})
    environment = {"type": "gymnasium", "id": "CartPole-v1"}
    cli.job(
        [{"id": "t"}], policy=policy, environment=environment, graders=[], rollouts_per_task=3, concurrency=1
    )
    process = cli.start()
    await until(lambda: trainer.episodes)
    process.kill()
    process.wait()
    trainer.meddle = lambda message: None
    process = cli.start()
    assert await asyncio.to_thread(process.wait) != 0
    assert "policy.unacknowledged" in cli.log and len(trainer.episodes) == 1


class ReLU:
    def __reduce__(self):
        return os.abort, ()


DEEP_HEAD = always(0) | {"pi.net.mlp.2.weight": np.eye(2)}


@pytest.mark.parametrize(
    ("model", "spec", "weights", "settings", "complaint"),
    [
        (
            {"fcnet_activation": "relu"},
            None,
            always(0),
            {},
            "is relu, but .* is tanh. Set activation to relu",
        ),
        ({}, None, always(0), {"activation": "elu"}, "Set activation to tanh"),
        (SimpleNamespace(fcnet_activation=ReLU), None, always(0), {}, "Set activation to relu"),
        ({"fcnet_activation": "elu"}, {"fcnet_activation": None}, always(0), {}, "Set activation to linear"),
        ({"fcnet_activation": "GELU"}, None, always(0), {}, "is gelu.*`target`"),
        ({"head_fcnet_activation": "tanh"}, None, DEEP_HEAD, {}, "Set head_activation to tanh"),
        ({"head_fcnet_activation": "tanh"}, None, always(0), {}, None),
        ({"fcnet_activation": "SiLU", "other": ReLU()}, None, always(0), {"activation": "swish"}, None),
        ({"fcnet_activation": "relu"}, None, always(0), {"check_activations": False}, None),
    ],
)
async def test_activations_must_be_the_trainers(trainer, out, model, spec, weights, settings, complaint):
    trainer.weights, trainer.config._model_config = weights, model
    trainer.config._rl_module_spec = spec and SimpleNamespace(model_config=spec)
    with pytest.raises(StopRun, match=complaint) if complaint else contextlib.nullcontext():
        await play(out, trainer.policy(**settings))
    assert len(trainer.episodes) == (not complaint)


async def test_a_run_that_a_wrong_activation_stopped_goes_on_once_it_is_mended(trainer, out):
    trainer.config._model_config = {"fcnet_activation": "relu"}
    with pytest.raises(StopRun):
        await play(out, trainer.policy())
    assert [rollout.reward for rollout in await play(out, trainer.policy(activation="relu"))] == [2.5]


@pytest.mark.parametrize("config", [None, 7, b"", pickle.dumps({}), b"\x82\x01."])
async def test_a_config_that_does_not_come_or_cannot_be_read(trainer, out, config, monkeypatch):
    def answer(message):
        if message["type"] != "GET_CONFIG":
            return None
        return asyncio.Event().wait() if config is None else framed({"type": "SET_CONFIG", "config": config})

    if config is None:
        monkeypatch.setattr("orchestrator.rllib.link.GREETING_S", 0.5)
    trainer.meddle = answer
    with pytest.raises(StopRun, match="set check_activations: false"):
        await play(out, trainer.policy())


async def test_episodes_that_cannot_be_sent_at_the_end_are_counted(trainer, out, caplog):
    async def last():
        await trainer.stop()
        return WALK[-1]

    await play(out, trainer.policy(), [*WALK[:-1], last])
    assert "episodes for the trainer were not sent" in caplog.text and "episodes=1" in caplog.text


async def test_a_trainer_that_wants_a_larger_batch_stops_the_run(trainer, out):
    trainer.batch_steps = 100
    with pytest.raises(StopRun, match=r"batch_steps \(3\) to its train_batch_size_per_learner"):
        await play(out, trainer.policy(batch_steps=3, timeout_s=0.5), rollouts=20, concurrency=1)
    assert {rollout.reward for rollout in read_rollouts(out)} == {2.5}


async def test_a_server_that_is_busy_with_another_client_is_an_outage(trainer, out, monkeypatch):
    monkeypatch.setattr("orchestrator.rllib.link.GREETING_S", 0.02)
    trainer.meddle = lambda message: asyncio.Event().wait()
    with pytest.raises(StopRun, match="one client at a time"):
        await play(out, trainer.policy(outage_s=0.02, max_attempts=1))
    assert list(read_rollouts(out)) == []


@pytest.mark.parametrize(
    ("answer", "words"),
    [
        (b"HTTP/1.0 400 Bad", "not with a length"),
        (b'00000015{"type":"PONG"}', "not msgpack.*2.49"),
        (b"00005000" + b"\x91" * 5000, "not msgpack"),
        (framed({"type": "PONG"}), "not a SET_STATE"),
        (state(), "no weights"),
        (state(w={**packed([1]), b"type": "|O"}), "'w' is not a whole array"),
        (state(w={**packed([1]), b"shape": [2]}), "'w' is not a whole array"),
    ],
    ids=range(7),
)
async def test_a_server_that_is_not_rllink_stops_the_run(trainer, out, answer, words):
    trainer.meddle = lambda message: answer if message["type"] == "GET_STATE" else None
    with pytest.raises(StopRun, match=words):
        await play(out, trainer.policy())


@pytest.mark.parametrize(
    ("weights", "words"),
    [
        (always(0, inputs=2), r"no observation of shape \[1\]"),
        (always(0) | {"pi.net.mlp.0.weight": np.zeros((4, 3)), "pi.net.mlp.0.bias": [0] * 4}, "4 outputs"),
        (always(0) | {"pi.net.mlp.0.bias": [np.nan, 0]}, "diverged"),
        (always(0) | {"encoder.lstm.weight": [0]}, "'encoder.lstm.weight'.*`target`"),
    ],
)
async def test_weights_that_do_not_fit_stop_the_run(trainer, out, weights, words):
    trainer.weights = weights
    with pytest.raises(StopRun, match=words):
        await play(out, trainer.policy())
    assert list(read_rollouts(out)) == []
