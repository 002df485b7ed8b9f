import asyncio
import email.utils
import json
import time

import pytest
from aiohttp import web
from hypothesis import given
from hypothesis import strategies as st

from orchestrator import ConfigError, Orchestrator, Reply, RetryLater, Step, StopRun, read_rollouts
from orchestrator.policies.apis.chat.calling import parse
from orchestrator.policies.apis.chat.stream import read_stream
from orchestrator.util import net
from support import Scripted, completion, in_turn, is_probe, refusal, sums

pytestmark = pytest.mark.usefixtures("quick_retries")


@pytest.fixture
def play(out):
    async def play(answer, *, job=None, **policy):
        async with Scripted(answer) as play.server:
            job = {"tasks": sums(1), "graders": "numeric", **(job or {})}
            await Orchestrator(out=out, policy=play.server.policy(**policy), **job).run()
        return next(read_rollouts(out))

    return play


def sse(*events):
    body = "".join(f"data: {event if isinstance(event, str) else json.dumps(event)}\n\n" for event in events)
    return web.Response(text=body, content_type="text/event-stream")


def delta(finish=None, **fields):
    return {"choices": [{"delta": fields, "finish_reason": finish}]}


async def test_the_request_carries_the_settings_and_usage_is_recorded(play, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-abc\n")
    usage = {"prompt_tokens": 7, "completion_tokens": 3}
    rollout = await play(lambda _: completion(usage=usage), sampling={"temperature": 0}, extra_body={"x": 1})
    messages = [{"role": "user", "content": "What is 0 + 1?"}]
    assert play.server.bodies == [{"model": "m", "temperature": 0, "x": 1, "messages": messages}]
    assert play.server.headers[0]["Authorization"] == "Bearer sk-abc"
    (turn,) = rollout.trajectory.turns
    assert (rollout.reward, turn.prompt_tokens, turn.completion_tokens) == (1, 7, 3)


async def test_the_default_key_may_be_unset_but_a_named_one_may_not(play, monkeypatch):
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)
    await play(lambda _: completion())
    assert "Authorization" not in play.server.headers[0]
    with pytest.raises(ConfigError, match="export NO_SUCH_KEY"):
        await play(lambda _: completion(), api_key_env="NO_SUCH_KEY")


@pytest.mark.parametrize(
    ("response", "text", "reasoning", "stop"),
    [
        (lambda: completion(None, usage={"completion_tokens": 1}), "", None, "done"),
        (lambda: completion(None, refusal="I cannot."), "", "Refusal: I cannot.", "done"),
        (lambda: completion(None, "length", reasoning="It is 1"), "", "It is 1", "length"),
        (lambda: completion("2", reasoning_content="It is 1"), "2", "It is 1", "done"),
        (lambda: completion([{"type": "text", "text": "2"}]), "2", None, "done"),
        (lambda: completion("cut \ud83d", "length"), "cut \ufffd", None, "length"),
        (
            lambda: sse(delta(reasoning="hm"), delta(content="a"), delta("stop", content="b")),
            "ab",
            "hm",
            "done",
        ),
    ],
)
async def test_unusual_replies_are_graded_as_they_are(play, response, text, reasoning, stop):
    rollout = await play(lambda _: response())
    trajectory = rollout.trajectory
    assert (trajectory.completion, trajectory.turns[0].reasoning, trajectory.stop_reason) == (
        text,
        reasoning,
        stop,
    )
    assert rollout.reward == 0


@pytest.mark.parametrize(
    "overflow",
    [
        lambda: refusal(
            400, "This model's maximum context length is 8 tokens", type="BadRequestError", code=400
        ),
        lambda: refusal(400, "prompt is longer than the maximum model length of 8"),
        lambda: web.json_response(
            {"object": "error", "message": "exceeds the maximum context length"}, status=400
        ),
        lambda: refusal(400, "too big", type="exceed_context_size_error"),
        lambda: refusal(400, "too big", code="context_length_exceeded"),
        lambda: refusal(400, "prompt is too long: 9 > 8"),
        lambda: refusal(413, "too big", type="request_too_large"),
        lambda: sse({"error": {"code": 400, "type": "exceed_context_size_error", "message": "too big"}}),
    ],
)
async def test_context_overflow_is_a_stop_reason_and_what_came_before_is_graded(play, overflow):
    tasks = [{**sums(1)[0], "follow_ups": ["Again."]}]
    rollout = await play(in_turn(completion, overflow), job={"tasks": tasks})
    assert (rollout.reward, rollout.trajectory.stop_reason, len(play.server.bodies)) == (
        1,
        "context_overflow",
        2,
    )


@pytest.mark.parametrize(
    "fault",
    [
        *(lambda status=status: refusal(status) for status in (408, 409, 429, 500, 502, 503, 529)),
        lambda: None,
        lambda: refusal(400, headers={"x-should-retry": "true"}),
        lambda: refusal(200, "upstream failed", code=502),
        lambda: completion("The answer is 9", "abort"),
        lambda: web.Response(text="<html>gateway</html>"),
        lambda: web.json_response({"choices": []}),
        lambda: web.json_response([1]),
        lambda: sse(delta(content="The answer is 9")),
        lambda: sse(delta(content="9"), {"error": {"message": "engine died"}}, "[DONE]"),
    ],
)
async def test_a_passing_fault_is_retried_and_never_graded(play, fault):
    rollout = await play(in_turn(fault, fault, completion))
    assert (rollout.reward, len(play.server.bodies)) == (1, 3)


@pytest.mark.parametrize(
    ("fault", "kind"),
    [
        (lambda: refusal(401, "Incorrect API key"), "auth"),
        (lambda: refusal(403), "auth"),
        (lambda: refusal(402), "quota"),
        (lambda: refusal(429, type="insufficient_quota", code="credit_balance_exhausted"), "quota"),
        (lambda: refusal(429, code="insufficient_quota"), "quota"),
        (lambda: refusal(429, details=[{"quotaId": "GenerateRequestsPerDayPerProject"}]), "quota"),
        (lambda: refusal(404, "The model `m` does not exist."), "not_found"),
        (lambda: refusal(400, code="model_not_found"), "not_found"),
        (lambda: web.Response(status=308, headers={"Location": "/elsewhere"}), "not_found"),
        (lambda: refusal(429, headers={"Retry-After": "86400"}), "stopped"),
        (lambda: web.json_response({"detail": "Unexpected keys: top_k"}, status=422), "bad_request"),
    ],
)
async def test_a_hopeless_fault_stops_the_run_and_spoils_no_task(play, out, fault, kind):
    with pytest.raises(StopRun) as stopped:
        await play(lambda _: fault(), job={"tasks": sums(100), "concurrency": 4})
    assert (stopped.value.kind, list(read_rollouts(out))) == (kind, [])
    assert len(play.server.bodies) <= 5


@pytest.mark.parametrize(
    ("fault", "kind", "tries"),
    [
        (lambda: refusal(400, "bad role"), "bad_request", 1),
        (lambda: refusal(500, headers={"x-should-retry": "false"}), "server_error", 1),
        (lambda: completion("", "content_filter"), "content_filter", 1),
        (lambda: refusal(500), "server_error", 3),
        (lambda: asyncio.sleep(60), "timeout", 3),
    ],
)
async def test_a_fault_of_one_request_fails_that_rollout(play, fault, kind, tries):
    rollout = await play(
        lambda body: completion() if is_probe(body) else fault(), max_attempts=3, timeout_s=1
    )
    assert (rollout.reward, rollout.error.stage, rollout.error.kind) == (None, "policy", kind)
    assert sum(not is_probe(body) for body in play.server.bodies) == tries


async def test_history_holds_valid_arguments_and_the_trajectory_the_raw_ones(play):
    tools = [{"type": "function", "function": {"name": "f"}}]

    class Game:
        def reset(self, task):
            return Step(tools=tools)

        def step(self, reply):
            answers = [{"role": "tool", "tool_call_id": c["id"], "content": "bad"} for c in reply.tool_calls]
            return Step(answers, done=not answers)

    broken = [{"function": {"name": "f", "arguments": '{"a": '}}]
    rollout = await play(
        in_turn(lambda: completion(None, tool_calls=broken), completion), job={"environment": Game}
    )
    _, call, answer = play.server.bodies[1]["messages"]
    assert (call["tool_calls"][0]["function"]["arguments"], play.server.bodies[1]["tools"]) == ("{}", tools)
    assert answer["tool_call_id"] == call["tool_calls"][0]["id"] != ""
    assert rollout.trajectory.messages[1]["tool_calls"][0]["function"]["arguments"] == '{"a": '


@given(
    pieces=st.lists(st.text(), min_size=1, max_size=8),
    size=st.integers(1, 40),
    newline=st.sampled_from(["\n", "\r\n"]),
)
def test_a_stream_reads_the_same_however_it_is_cut(pieces, size, newline):
    events = [
        delta(content=p, tool_calls=[{"index": 0, "id": "c", "function": {"arguments": p}}]) for p in pieces
    ]
    events += [delta("length"), {"choices": [], "usage": {"completion_tokens": 5}}]
    lines = [": ping", *(f"data: {json.dumps(event, ensure_ascii=False)}" for event in events), "data:[DONE]"]
    raw = (newline * 2).join(lines).encode()

    async def chunks():
        for start in range(0, len(raw), size):
            yield raw[start : start + size]

    text = "".join(pieces)
    call = {"id": "c", "type": "function", "function": {"name": "", "arguments": text}}
    assert parse(asyncio.run(read_stream(chunks()))) == Reply(text, None, [call], "length", 0, 5)


async def test_an_empty_stream_is_no_reply():
    async def chunks():
        yield b"data: [DONE]\n\n"

    with pytest.raises(RetryLater):
        await read_stream(chunks())


async def test_an_oversized_reply_is_refused(play, monkeypatch):
    monkeypatch.setattr(net, "MAX_BODY_BYTES", 1000)
    assert (await play(lambda _: completion("1" * 2000))).error.kind == "too_large"


@pytest.mark.parametrize(
    ("headers", "seconds"),
    [
        ({"Retry-After": "1.5"}, 1.5),
        ({"retry-after-ms": "250", "Retry-After": "9"}, 0.25),
        ({"Retry-After": "Wed, 21 Oct 2015 07:28:00 GMT"}, 0),
        ({"Retry-After": "-3"}, 0),
        *(({"Retry-After": text}, None) for text in ("soon", "nan", "inf", "")),
    ],
)
def test_retry_after(headers, seconds):
    assert net.retry_after(headers) == seconds


def test_retry_after_as_a_date(monkeypatch):
    monkeypatch.setattr(time, "time", lambda: 1_000_000_000)
    assert net.retry_after({"Retry-After": email.utils.formatdate(1_000_000_030, usegmt=True)}) == 30
