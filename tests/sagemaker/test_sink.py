import asyncio
import csv
import json
import pickle

import pytest

from orchestrator import Orchestrator
from orchestrator.cli.feedback import retry_undelivered
from orchestrator.config.load import load_job
from orchestrator.errors import ConfigError, Replay
from orchestrator.sagemaker import AsyncFeedbackClient, tokens
from orchestrator.util.secrets import Secrets
from support import adder, sums, until
from support.sagemaker import ARN, CHAT, OTHER_ARN, agent_for, counts, error, undelivered


def run(out, runtime, tasks, **sink):
    feedback = {"type": "sagemaker", "allowed_endpoints": [runtime.url], **sink}
    return Orchestrator(out=out, tasks=tasks, policy=adder, graders=["numeric"], feedback=feedback).run()


async def test_in_a_plain_run_the_rows_carry_the_ids(out, runtime, monkeypatch):
    monkeypatch.setenv("RFT_RUNTIME_ENDPOINT", runtime.url)
    rows = sums(4)
    rows[0] |= {"metadata": runtime.metadata("nested")}
    rows[1] |= {"jobArn": ARN, "rolloutId": "flat", "metadata": {"source": "elsewhere"}}
    rows[2] |= {"job_arn": ARN, "trajectory_id": "wrong", "answer": -1}
    with pytest.raises(ConfigError, match=r"rows\[3\]: SageMaker cannot take this task: .* needs a job_arn"):
        await run(out, runtime, rows)
    rows[3] |= {"metadata": runtime.metadata("flat")}
    with pytest.raises(ConfigError, match=r"rows\[3\]: an earlier row has the trajectory id 'flat'"):
        await run(out, runtime, rows)
    assert runtime.calls == []
    assert (await run(out, runtime, rows[:3])).ok
    assert runtime.rewards == {"nested": [1], "flat": [1], "wrong": [0]}


def test_variants_may_not_share_a_trajectory():
    job = {"policy": "simulated", "graders": ["numeric"], "feedback": [{"type": "sagemaker"}]}
    with pytest.raises(ConfigError, match="one variant"):
        load_job(job | {"sweep": {"max_turns": [1, 2]}})


@pytest.mark.parametrize("executor", [{"type": "local"}, {"type": "process", "workers": 1}])
async def test_a_plain_run_may_sample_from_sagemaker_too(tmp_path, out, runtime, executor):
    with (tmp_path / "tasks.csv").open("w", newline="") as file:
        rows = [[row["prompt"], row["answer"], json.dumps(runtime.metadata(row["id"]))] for row in sums(3)]
        csv.writer(file).writerows([["prompt", "answer", "metadata"], *rows])
    job = {"tasks": tmp_path / "tasks.csv", "graders": ["numeric"], "executor": executor}
    summary = await Orchestrator(out=out, sagemaker={"allowed_endpoints": runtime.url}, **job).run()
    assert summary.ok and runtime.rewards == {"t0": [1], "t1": [1], "t2": [1]}
    assert sorted(call.trajectory for call in runtime.to(CHAT)) == ["t0", "t1", "t2"]


async def test_the_section_reaches_the_policy_and_the_sink(runtime):
    sinks = [{"type": "sagemaker", "rate_limit": 5}, {"type": "webhook", "url": runtime.url}]
    job = load_job(
        {"graders": ["numeric"], "sagemaker": {"allowed_endpoints": runtime.url}, "feedback": sinks}
    )
    policy, (sink, _) = pickle.loads(pickle.dumps((job.policy, job.feedback)))
    assert (policy.allowed_endpoints, sink.allowed_endpoints) == ([runtime.url], [runtime.url])
    assert sink.rate_limit == 5


@pytest.mark.parametrize("short", [True, False])
async def test_a_plain_run_never_adds_a_replays_turns_to_a_trajectory(out, runtime, short):
    class Breaks:
        async def reset(self, task):
            return task.prompt

        async def step(self, reply):
            raise Replay("the sandbox is gone")

    section = {"allowed_endpoints": runtime.url}
    job = {"sagemaker": section} if short else {"policy": {"type": "sagemaker", **section}}
    rows = [sums(1)[0] | {"metadata": runtime.metadata("t")}]
    environment = {"type": "python", "target": Breaks}
    summary = await Orchestrator(out=out, tasks=rows, environment=environment, **job).run()
    assert (summary.failed, len(runtime.to(CHAT))) == (1, 1)


def test_replays_can_be_asked_for_but_a_failed_trajectory_is_not_played_again():
    job = {"graders": ["numeric"], "sagemaker": None}
    assert load_job(job | {"rollout_attempts": 2}).rollout_attempts == 2
    with pytest.raises(ConfigError, match="on_group_failure: with SageMaker"):
        load_job(job | {"on_group_failure": "retry"})


async def test_a_run_ends_in_an_outage_and_the_next_delivers(out, runtime):
    rows = [row | {"metadata": runtime.metadata(row["id"])} for row in sums(12)]
    await runtime.stop()
    assert not (await run(out, runtime, rows, outage_s=0.1)).ok and counts(out) == (0, 24, 0)
    await runtime.start()
    assert (await run(out, runtime, rows)).ok and len(runtime.rewards) == 12


@pytest.mark.parametrize(
    ("state", "report", "expected"),
    [
        ("reward_received", "report_complete", (2, 0, 0)),
        ("failed", "report_error", (1, 0, 0)),
        ("failed", "report_complete", (0, 0, 2)),
        ("ready", "report_error", (0, 0, 1)),
        ("expired", "report_complete", (1, 0, 1)),
    ],
)
async def test_a_finished_trajectory_is_a_success_only_if_it_agrees(out, runtime, state, report, expected):
    name = "current status: reward_received"
    runtime.states[name] = state
    async with AsyncFeedbackClient(out, allowed_endpoints=[runtime.url]) as feedback:
        await getattr(feedback, report)(runtime.metadata(name), 1)
    assert counts(out) == expected


async def test_feedback_retry_sends_an_agents_dead_letters(tmp_path, out, runtime):
    runtime.before = lambda call: None if call.path == CHAT else error(404)
    async with agent_for(tmp_path, runtime) as trainer:
        await trainer.push(runtime.request(1))
        await until(lambda: counts(out) == (0, 0, 2))
    runtime.before = lambda _: None
    assert await asyncio.to_thread(retry_undelivered, out) == 0
    assert runtime.rewards == {"t1": [1]}


async def test_a_job_that_asks_for_a_day_holds_up_neither_another_job_nor_the_end(out, runtime):
    def before(call):
        if call.job == OTHER_ARN:
            (refusal := error(429)).headers["Retry-After"] = "86400"
            return refusal
        return None

    runtime.before = before
    rows = [row | {"metadata": runtime.metadata(row["id"], OTHER_ARN)} for row in sums(100)]
    rows[-1]["metadata"]["job_arn"] = ARN
    async with asyncio.timeout(60):
        assert not (await run(out, runtime, rows, outage_s=3600)).ok and counts(out) == (2, 198, 0)
    assert all("longer than outage_s" in call.error for call in undelivered(out))
    runtime.before = lambda _: None
    assert (await run(out, runtime, rows)).ok and len(runtime.rewards) == 100


async def test_a_job_whose_calls_time_out_is_left_one_at_a_time(out, runtime):
    async def before(call):
        if call.job == OTHER_ARN:
            await asyncio.Future()

    runtime.before = before
    rows = [row | {"metadata": runtime.metadata(row["id"], OTHER_ARN)} for row in sums(400)]
    rows[-1]["metadata"]["job_arn"] = ARN
    running = asyncio.create_task(run(out, runtime, rows, concurrency=8, timeout_s=0.5))
    try:
        await until(lambda: runtime.rewards)
    finally:
        running.cancel()
        await asyncio.wait([running])
    assert len(runtime.calls) < 200


async def test_one_token_serves_all_until_it_is_refused(out, runtime, monkeypatch, tmp_path):
    keys, signed, sign = tmp_path / "credentials", [], tokens.sign
    monkeypatch.setattr(
        tokens, "sign", lambda keys, region: signed.append(keys.access_key) or sign(keys, region)
    )
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(keys))
    async with AsyncFeedbackClient(out, allowed_endpoints=[runtime.url]) as feedback:
        for key in ("OLD", "NEW"):
            keys.write_text(f"[default]\naws_access_key_id = {key}\naws_secret_access_key = s\n")
            runtime.before = lambda call, key=key: None if call.scope[0] == key else error(403)
            await asyncio.gather(
                *(feedback.report_complete(runtime.metadata(f"{key}{n}"), 1) for n in range(20))
            )
            assert await feedback.flush()
    assert (signed, len(runtime.rewards)) == (["OLD", "NEW"], 40)


async def test_a_token_is_replaced_before_its_credentials_can_expire(monkeypatch):
    source = tokens.Tokens(Secrets())
    first = await source.get("us-west-2")
    assert await source.get("us-west-2") is first
    monkeypatch.setattr(tokens, "KEPT_S", 0)
    assert await source.get("us-west-2") is not first
    source.close()


async def test_calls_that_are_denied_wait_on_disk_without_the_token(out, runtime):
    runtime.before = lambda call: error(403, message=f"Invalid {call.token} or X-Amz-Security-Token=abc%2F&x")
    async with AsyncFeedbackClient(out, allowed_endpoints=[runtime.url], grace_s=0) as feedback:
        await feedback.report_complete(runtime.metadata("t"), 1)
        await until(lambda: undelivered(out)[0].error)
    (waiting,) = undelivered(out)
    assert not waiting.dead and "Invalid [secret] or X-Amz-Security-Token=[secret]&x" in waiting.error
    assert "AmazonSageMakerJobRuntimeAccess" in waiting.error
