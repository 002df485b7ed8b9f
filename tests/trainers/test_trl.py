"""The adapter against the few attributes of a trainer that it reads. tests/peers has the real one."""

import asyncio
import functools
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from orchestrator import AgentResult, ConfigError, Orchestrator, Refused, read_rollouts
from orchestrator.client import Client
from orchestrator.service.server import serving
from orchestrator.testing import SimulatedModel
from orchestrator.trainers.trl import ModelPolicy, RolloutFunc, groups_in, rollout_reward
from support import Scripted, completion, unused_port, wait_until
from support.agents import ask

ROWS = [{"prompt": name, "bonus": bonus} for bonus, name in enumerate(["a", "b", "fail", "split", "text"])]


def trainer(*, size=2, rank=0, step=0, training=True, rows=ROWS, held_out=None, **more):
    return SimpleNamespace(
        model=SimpleNamespace(training=training),
        num_generations=size,
        num_generations_eval=1,
        accelerator=SimpleNamespace(process_index=rank),
        state=SimpleNamespace(global_step=step),
        processing_class=SimpleNamespace(eos_token_id=2),
        temperature=1.0,
        train_dataset=rows,
        eval_dataset=held_out,
        **more,
    )


def test_one_row_for_each_entry_and_none_for_what_cannot_be_one(job, caplog):
    with Orchestrator(**job) as engine:
        function = RolloutFunc(engine, leave_out_split=True)
        columns = function(["b", "fail", "a", "split", "text"], trainer(size=1, step=4))
    metrics = {}
    assert rollout_reward(log_metric=metrics.__setitem__, **columns) == [2, None, 1, None, None]
    assert metrics == {"rollouts/failed": 0.2, "rollouts/split": 0.2, "rollouts/no_tokens": 0.2}
    whole, stub = [20, 2, 30, 21, 2], [2]
    assert columns["completion_ids"] == [whole, stub, whole, stub, stub]
    assert columns["env_mask"][:2] == [[1, 1, 0, 1, 1], [0]]
    assert columns["logprobs"][:2] == [[-0.5, -0.25, 0, -1, -2], [0]]
    assert columns["prompt_ids"][:2] == [[10], [2]]
    assert "1 of 5 rollouts have several token records" in caplog.text
    assert {rollout.policy_version for rollout in read_rollouts(job["out"])} == {4}


def test_a_rollout_that_cannot_be_trained_on_whole_stops_the_training(job):
    with Orchestrator(**job) as engine, pytest.raises(ConfigError, match="2 token records, because a turn"):
        RolloutFunc(engine)(["a", "split"], trainer(size=1))


def test_a_call_states_its_version_and_lifts_a_pause(job):
    with Orchestrator(**job) as engine:
        engine.pause_sync()
        assert RolloutFunc(engine)(["a"], trainer(size=1, step=7))["rollout_reward"] == [1]
    assert [rollout.policy_version for rollout in read_rollouts(job["out"])] == [7]


async def test_a_group_grader_sees_whole_groups_or_none(job):
    async def size(trajectories):
        return [len(trajectories) * 10 + trajectories[0].task.row["bonus"]] * len(trajectories)

    def rank(source):
        with source:
            function = RolloutFunc(source, own_weight_sync=True)
            columns = function(list("bbbbaaaa"), trainer(size=4, rank=1))
            assert columns["rollout_reward"] == [41] * 4 + [40] * 4
            with pytest.raises(ConfigError, match="6 rollouts, which splits groups of 4"):
                function(list("aaaabb"), trainer(size=4))

    job["graders"] = [{"type": "python", "target": size, "group": True}]
    await asyncio.to_thread(rank, Orchestrator(**job))
    async with Orchestrator(**job) as engine, serving(engine._engine, "127.0.0.1", 0, None) as url:
        await asyncio.to_thread(rank, Client(url))


@pytest.mark.parametrize(
    ("settings", "own", "refused"),
    [
        ({"use_vllm": False, "vllm_mode": "server"}, False, True),
        ({"use_vllm": True, "vllm_mode": "colocate"}, False, True),
        ({"use_vllm": False, "training": False, "step": 3}, False, True),
        ({"use_vllm": True, "vllm_mode": "server"}, False, False),
        ({"use_vllm": False}, True, False),
        ({"use_vllm": False, "training": False}, False, False),
    ],
)
def test_a_server_that_would_keep_its_first_weights_is_refused(job, settings, own, refused):
    with (
        Scripted(lambda _: completion()) as server,
        Orchestrator(**job | {"policy": server.policy(sampling={"temperature": 1})}) as engine,
    ):
        # This server gives no ids, which shows only once it has been called.
        with pytest.raises(ConfigError, match="use_vllm=True" if refused else "no token ids"):
            RolloutFunc(engine, own_weight_sync=own)(["a"], trainer(size=1, held_out=ROWS, **settings))
        assert bool(server.bodies) != refused


@pytest.mark.parametrize(
    ("policy", "cause"),
    [
        ({}, "is not set"),
        ({"sampling": {"temperature": 0.6}}, "temperature 1, but the policy's is 0.6"),
        ({"base_url": ["http://127.0.0.1:1/v1", "http://127.0.0.1:2/v1"]}, "one server"),
    ],
)
async def test_trls_server_must_sample_what_trl_trains(job, policy, cause):
    def rank(source):
        with source, pytest.raises(ConfigError, match=cause):
            RolloutFunc(source)(["a"], trainer(size=1, use_vllm=True, vllm_mode="server"))

    async with Scripted(lambda _: completion()) as server:
        job["policy"] = server.policy() | policy
        await asyncio.to_thread(rank, Orchestrator(**job))
        async with Orchestrator(**job) as engine, serving(engine._engine, "127.0.0.1", 0, None) as url:
            await asyncio.to_thread(rank, Client(url))


def test_rollouts_of_a_server_that_has_restarted_stop_the_training(out, monkeypatch):
    monkeypatch.setattr("orchestrator.training.updates.restart_watch.FIRST_CHECK_S", 20)
    port, rows = unused_port(), [{"prompt": "What is 1 + 1?", "answer": 2}]
    policy = {"base_url": f"http://127.0.0.1:{port}/v1", "model": "m", "tokens": "vllm"}
    with Orchestrator(out=out, policy=policy, graders="numeric") as engine:
        step = functools.partial(RolloutFunc(engine, own_weight_sync=True), [rows[0]["prompt"]])
        with SimulatedModel(tokens="vllm", port=port):
            assert step(trainer(size=1, step=3, rows=rows))["rollout_reward"] == [1]
        wait_until(lambda: engine.replicas_sync()[0].status == "stale")
        with SimulatedModel(tokens="vllm", port=port), pytest.raises(ConfigError, match="may have restarted"):
            step(trainer(size=1, step=3, rows=rows))


def test_other_reward_functions_give_a_stub_no_reward(job):
    def plain(prompts, **_):
        return [7] * len(prompts)

    class Awaited:
        async def __call__(self, prompts, **_):
            return [8] * len(prompts)

    hooks = []
    functions = [plain, functools.partial(Awaited()), SimpleNamespace(register_forward_hook=hooks.append)]
    with Orchestrator(**job) as engine:
        function = RolloutFunc(engine, leave_out_split=True)
        for prompts in (["fail", "a", "a"], ["a", "split", "fail"]):
            columns = function(prompts, trainer(size=1, reward_funcs=functions)) | {"prompts": prompts}
    assert functions[0](**columns) == [7, None, None]
    assert asyncio.run(functions[1](**columns)) == [8, None, None]
    (hook,) = hooks
    hook(None, None, output := SimpleNamespace(logits=np.ones((3, 1))))
    assert np.isnan(output.logits[:, 0]).tolist() == [False, True, True]


@given(st.lists(st.integers(0, 2), min_size=1, max_size=8), st.integers(1, 5), st.data())
def test_groups_are_cut_where_trl_cuts_them(tasks, size, data):
    everything = [task for task in tasks for _ in range(size)]
    first = data.draw(st.integers(0, len(everything) - 1))
    own = everything[first : data.draw(st.integers(first + 1, len(everything)))]
    groups = groups_in(own, first, size)
    assert [at for group in groups for at in group] == list(range(len(own)))
    numbers = [{(first + at) // size for at in group} for group in groups]
    assert numbers == [{first // size + n} for n in range(len(groups))]


async def test_ranks_and_calls_at_one_step_never_share_a_rollout(job):
    def rank(number):
        with Client(url) as client:
            function = RolloutFunc(client, own_weight_sync=True)
            return [function(["a", "a"], trainer(size=4, rank=number))["rollout_id"] for _ in range(2)]

    async with Orchestrator(**job) as engine, serving(engine._engine, "127.0.0.1", 0, None) as url:
        ranks = await asyncio.gather(*(asyncio.to_thread(rank, number) for number in (0, 1)))
    assert len({name for calls in ranks for names in calls for name in names}) == 8


def test_where_rows_come_from(job):
    chat = [{"content": "a", "role": "user"}]
    with Orchestrator(**job) as engine:
        function = RolloutFunc(engine)
        held_out = {"x": [{"prompt": "a", "bonus": 5}], "y": [{"prompt": chat, "bonus": 6}] * 2}
        assert function(["a", "a"], trainer())["rollout_reward"] == [1, 1]
        columns = function(
            ["a", [{"role": "user", "content": "a"}]], trainer(training=False, held_out=held_out)
        )
        assert columns["rollout_reward"] == [6, 7]
        own = RolloutFunc(engine, task_for=lambda prompt: {"prompt": prompt, "bonus": 8})
        assert own(["z"], trainer(size=1, rows=iter(ROWS)))["rollout_reward"] == [9]
        for prompt, rows, words in [
            ("z", ROWS, "not in the trainer's data set"),
            ("a", iter(ROWS), "streamed data set"),
            ("a", [*ROWS, {"prompt": "b", "bonus": 9}], "rows 1 and 5 of the data set differ"),
            ("text", ROWS, "Set policy.tokens"),
        ]:
            with pytest.raises(ConfigError, match=words):
                RolloutFunc(engine)([prompt], trainer(size=1, rows=rows))
    with pytest.raises(ConfigError, match="rollout_func=RolloutFunc"):
        rollout_reward(prompts=["a"], completions=["b"])


def test_the_model_is_not_sampled_behind_the_trainers_back(job):
    with Orchestrator(**job | {"policy": ModelPolicy()}) as engine:
        (rollout,) = engine.evaluate_sync(policy_version=0, tasks=ROWS[:1]).rollouts
    assert (rollout.reward, rollout.error.kind) == (None, "no_trainer")


def test_no_adapter_imports_its_trainer_or_the_engine():
    code = """
import sys, orchestrator.client
from orchestrator.trainers import slime, trl, verl
assert not sys.modules.keys() & {"torch", "trl", "verl", "slime", "numpy", "orchestrator.engine.orchestrator"}
"""
    subprocess.run([sys.executable, "-c", code], check=True)


async def test_the_model_policy_refuses_an_image_in_place_of_dropping_it():
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,iVBORw0KGgo="}}
    with pytest.raises(Refused, match="only text can be sent, and a message holds image_url"):
        await ModelPolicy()([{"role": "user", "content": [image]}], [])


def test_several_trained_roles_are_refused(job):
    def duel(task, model):
        return AgentResult(ask(model, task.messages)["content"], rewards={"a": 1, "b": 0})

    job |= {"environment": {"type": "agent", "target": duel}, "roles": {"a": {}, "b": {}}}
    with Orchestrator(**job) as engine, pytest.raises(ConfigError, match="the job trains 2 roles"):
        RolloutFunc(engine)(["a"], trainer(size=1))
