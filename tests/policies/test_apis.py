"""Policies of type anthropic, responses and completions, against scripted servers."""

import contextlib
import json
import re
from types import SimpleNamespace

import pytest
import yaml
from aiohttp import web

from orchestrator import ConfigError, Orchestrator, Refused, RetryLater, StopRun, read_rollouts
from orchestrator.policies import keys
from orchestrator.policies.apis.chat.calling import ChatApi
from orchestrator.policies.apis.messages.calling import MessagesApi
from orchestrator.policies.apis.messages.serving import MessagesRequest
from orchestrator.policies.apis.responses.calling import ResponsesApi
from orchestrator.policies.base import Episode, Options
from orchestrator.sections.registry import section_class
from orchestrator.util.secrets import Secrets
from support import ROOT, Scripted, refusal, sums, unused_port
from support.apis import ARGUMENTS, BODIES, EVENTS, THOUGHT, USAGE, message, response, sent, streamed

pytestmark = pytest.mark.usefixtures("quick_retries")
every_api = pytest.mark.parametrize("api", ["anthropic", "responses", "completions"])
both_ways = pytest.mark.parametrize("stream", [False, True])

LIMIT = {"max_tokens": 64}
ASK = [{"role": "user", "content": "Add."}]
TOOLS = [{"type": "function", "function": {"name": "add", "description": "Adds."}}]
PICTURE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
REFUSAL = {"type": "message", "role": "assistant", "content": [{"type": "refusal", "refusal": "Not 7."}]}
SCHEMA = {"type": "object", "properties": {}}


class Server(Scripted):
    """Also keeps each request's path and query."""

    def __init__(self, answer):
        super().__init__(answer)
        self.targets = []

    async def _handle(self, request):
        self.targets.append(request.path_qs)
        return await super()._handle(request)


def plain(api, text="1", **kind):
    return lambda request: sent(api, BODIES[api](text, **kind), request)


@contextlib.asynccontextmanager
async def calling(api, answer, path="/v1", **settings):
    async with Server(answer) as server:
        settings = {"sampling": LIMIT, "base_url": server.url + path} | settings
        config = section_class("policies", api)(type=api, model="m", **settings)
        async with contextlib.aclosing(config.build(SimpleNamespace(secrets=Secrets()))) as policy:
            yield policy, server


async def call(api, answer, messages=ASK, tools=(), options=None, **settings):
    async with calling(api, answer, **settings) as (policy, server):
        episode = Episode()
        episode.options = options
        return await policy.generate(messages, tools, episode), server


async def run(out, server, api, job=None, **policy):
    job = {"tasks": sums(1), "graders": "numeric", **(job or {})}
    await Orchestrator(out=out, policy=server.policy(type=api, **{"sampling": LIMIT} | policy), **job).run()
    return list(read_rollouts(out))


@both_ways
@pytest.mark.parametrize("api", BODIES)
@pytest.mark.parametrize("cut", [False, True])
async def test_a_reply_and_its_usage(api, stream, cut):
    reply, _ = await call(api, plain(api, " é 1\n", cut=cut), stream=stream)
    assert (reply.text, reply.stop) == (" é 1\n", "length" if cut else None)
    assert {name: getattr(reply, f"{name}_tokens") for name in USAGE} == USAGE
    assert reply.cache_write_tokens == (3 if api in ("anthropic", "responses") else 0)


@both_ways
@pytest.mark.parametrize("api", ["anthropic", "responses"])
@pytest.mark.parametrize("returned", [True, False])
async def test_a_tool_call_goes_back_with_its_reasoning(api, stream, returned):
    async with calling(api, plain(api, call=True), stream=stream, return_reasoning=returned) as (
        policy,
        server,
    ):
        reply = await policy.generate(ASK, TOOLS, episode := Episode())
        said = {"role": "assistant", "content": reply.text, "tool_calls": reply.tool_calls}
        result = {"role": "tool", "tool_call_id": "c1", "content": [PICTURE]}
        await policy.generate([*ASK, said, result], TOOLS, episode)
    (function,) = (call["function"] for call in reply.tool_calls)
    assert (reply.reasoning, function["name"]) == (THOUGHT, "add")
    assert json.loads(function["arguments"]) == json.loads(ARGUMENTS)
    second = server.bodies[1]
    if api == "anthropic":
        image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}
        assert second["messages"][1:] == [
            {"role": "assistant", "content": message("1", call=True)["content"][0 if returned else 2 :]},
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c1", "content": [image]}]},
        ]
        assert second["tools"] == [{"name": "add", "description": "Adds.", "input_schema": SCHEMA}]
    else:
        bare = [
            {"type": "message", "role": "assistant", "content": "1"},
            {"type": "function_call", "call_id": "c1", "name": "add", "arguments": ARGUMENTS},
        ]
        image = {"type": "input_image", "image_url": PICTURE["image_url"]["url"], "detail": "auto"}
        assert second["input"][1:] == [
            *(response("1", call=True)["output"] if returned else bare),
            {"type": "function_call_output", "call_id": "c1", "output": [image]},
        ]
        assert second["tools"] == [
            {"type": "function", **TOOLS[0]["function"], "strict": False, "parameters": SCHEMA}
        ]


async def test_reasoning_that_is_only_an_id_does_not_go_back():
    body = response("1", call=True)
    del body["output"][0]["encrypted_content"]
    reply, _ = await call("responses", lambda _: web.json_response(body))
    assert [(item["type"], "id" in item) for item in reply.opaque["output"]] == [
        ("message", False),
        ("function_call", False),
    ]


async def test_a_tool_call_that_was_cut_off_keeps_what_was_written():
    events = list(EVENTS["anthropic"](message("1", cut=True, call=True)))
    events = [event for event in events if event.get("delta", {}).get("partial_json") != "}"]
    reply, _ = await call("anthropic", lambda _: streamed(events), stream=True)
    assert (reply.stop, reply.tool_calls[0]["function"]["arguments"]) == ("length", ARGUMENTS[:-1])


async def test_commentary_is_not_the_answer():
    body = response("42")
    aside = response("Let me see, 7.")["output"][0] | {"phase": "commentary"}
    body["output"] = [aside, body["output"][0] | {"phase": "final_answer"}]
    reply, _ = await call("responses", lambda _: web.json_response(body))
    assert (reply.text, reply.reasoning, reply.opaque["output"]) == ("42", "Let me see, 7.", body["output"])


async def test_a_history_is_put_in_the_order_that_messages_demands():
    calls = [
        {"id": n, "function": {"name": "add", "arguments": text}}
        for n, text in zip("ab", ("", "{"), strict=True)
    ]
    history = [
        {"role": "system", "content": "Be brief."},
        *ASK,
        {"role": "assistant", "content": " "},
        {"role": "user", "content": "Well?"},
        {"role": "assistant", "content": "", "tool_calls": calls},
        {"role": "tool", "tool_call_id": "a", "content": ""},
        {"role": "system", "content": "Hurry."},
        {"role": "tool", "tool_call_id": "b", "content": "2"},
    ]
    _, server = await call("anthropic", plain("anthropic"), history)
    (body,) = server.bodies
    assert body["system"] == [{"type": "text", "text": "Be brief."}]
    assert [
        [b.get("text") or b.get("tool_use_id") or b["input"] for b in m["content"]] for m in body["messages"]
    ] == [
        ["Add.", "Well?"],
        [{}, {"INVALID_JSON": "{"}],
        ["a", "b", "Hurry."],
    ]


async def test_a_base_model_continues_one_text():
    texts = [("system", "Sums."), ("user", "Q: 1+1\nA:"), ("assistant", "2"), ("user", "Q: 2+2\nA:")]
    history = [{"role": role, "content": text} for role, text in texts]
    _, server = await call("completions", plain("completions"), history, sampling=LIMIT | {"stop": ["Q:"]})
    prompt = "Sums.\n\nQ: 1+1\nA: 2\n\nQ: 2+2\nA:"
    assert server.bodies == [{"model": "m", **LIMIT, "stop": ["Q:"], "prompt": prompt}]


@pytest.mark.parametrize(
    ("api", "part", "tools"),
    [
        ("completions", PICTURE, ()),
        ("completions", {"type": "text", "text": "Add."}, TOOLS),
        ("anthropic", {"type": "input_audio", "input_audio": {}}, ()),
        ("responses", {"type": "video_url", "video_url": {}}, ()),
    ],
)
async def test_what_an_api_cannot_carry_is_refused(api, part, tools):
    with pytest.raises(Refused, match=api):
        await call(api, plain(api), [{"role": "user", "content": [part]}], tools)


SHAPE = {"type": "json_schema", "json_schema": {"name": "n", "schema": SCHEMA}}
ASKED = Options(500, ["b"], {"type": "function", "function": {"name": "add"}}, False, SHAPE)


@pytest.mark.parametrize(
    ("api", "expected"),
    [
        (
            "openai",
            {
                "max_tokens": 64,
                "stop": ["a", "b"],
                "tool_choice": ASKED.tool_choice,
                "response_format": SHAPE,
            },
        ),
        (
            "anthropic",
            {
                "max_tokens": 64,
                "stop": None,
                "stop_sequences": ["a", "b"],
                "tool_choice": {"type": "tool", "name": "add", "disable_parallel_tool_use": True},
                "output_config": {"effort": "low", "format": {"type": "json_schema", "schema": SCHEMA}},
            },
        ),
        (
            "responses",
            {
                "max_tokens": None,
                "max_output_tokens": 64,
                "stop": None,
                "store": False,
                "tool_choice": {"type": "function", "name": "add"},
                "reasoning": {"effort": "low"},
                "include": ["reasoning.encrypted_content"],
                "text": {"format": {"type": "json_schema", "name": "n", "schema": SCHEMA}},
            },
        ),
    ],
)
async def test_settings_and_a_callers_options_get_the_apis_names(api, expected):
    sampling = LIMIT | {"stop": "a", "reasoning_effort": "low"}
    _, server = await call(api, plain(api), tools=TOOLS, options=ASKED, sampling=sampling)
    assert {key: server.bodies[0].get(key) for key in expected} == expected
    _, server = await call(api, plain(api), options=Options(max_tokens=20, tool_choice="required"))
    (body,) = server.bodies
    assert (body.get("max_tokens") or body["max_output_tokens"], body.get("tool_choice")) == (20, None)


async def test_responses_gets_stop_strings_from_us():
    reply, _ = await call(
        "responses", plain("responses", "4\nQ: 9", cut=True), sampling={"stop": ["9", "\nQ"]}
    )
    assert (reply.text, reply.stop) == ("4", None)


async def test_a_response_that_used_up_its_limit_was_cut_off():
    reply, _ = await call("responses", plain("responses"), sampling={"max_tokens": USAGE["completion"]})
    assert reply.stop == "length"


def incomplete(reason):
    return {"status": "incomplete", "incomplete_details": reason and {"reason": reason}}


def failed(code):
    return {"status": "failed", "error": code and {"code": code, "message": "no"}}


@both_ways
@pytest.mark.parametrize(
    ("api", "change", "fault", "kind"),
    [
        ("anthropic", {"stop_reason": "refusal"}, Refused, "content_filter"),
        ("anthropic", {"stop_reason": "pause_turn"}, Refused, "unknown_finish"),
        ("anthropic", {"stop_reason": "schema_enforcement_failed"}, Refused, "unknown_finish"),
        ("anthropic", {"stop_reason": None}, RetryLater, None),
        ("anthropic", {"content": [], "usage": {"output_tokens": 0}}, RetryLater, "bad_reply"),
        ("anthropic", {"content": [], "stop_reason": "tool_use"}, RetryLater, "bad_reply"),
        ("anthropic", {"content": [{"type": "text", "text": [4]}]}, RetryLater, "bad_reply"),
        ("responses", incomplete("content_filter"), Refused, "content_filter"),
        ("responses", {"output": [REFUSAL]}, Refused, "content_filter"),
        ("responses", incomplete("steered"), Refused, "unknown_finish"),
        ("responses", incomplete(None), Refused, "unknown_finish"),
        ("responses", {"status": "cancelled"}, RetryLater, "aborted"),
        ("responses", failed(None), RetryLater, "aborted"),
        ("responses", failed("server_error"), RetryLater, "server_error"),
        ("responses", failed("rate_limit_exceeded"), RetryLater, "rate_limited"),
        ("responses", failed("invalid_image"), Refused, "bad_request"),
        ("responses", failed("image_content_policy_violation"), Refused, "content_filter"),
        ("responses", failed("insufficient_quota"), StopRun, "quota"),
        ("responses", {"output": [], "usage": {"output_tokens": 0}}, RetryLater, "bad_reply"),
        ("responses", {"output": [{"type": "message", "content": 4}]}, RetryLater, "bad_reply"),
        ("completions", {"choices": [{"text": "4", "finish_reason": "abort"}]}, RetryLater, "aborted"),
        ("completions", {"choices": [{"text": "4", "finish_reason": "odd"}]}, Refused, "unknown_finish"),
        (
            "completions",
            {"choices": [{"text": "", "finish_reason": "stop"}], "usage": {}},
            RetryLater,
            "bad_reply",
        ),
    ],
)
async def test_only_the_models_own_reply_is_one(api, change, fault, kind, stream):
    with pytest.raises(fault) as raised:
        await call(api, lambda request: sent(api, BODIES[api]("1") | change, request), stream=stream)
    assert kind in (None, raised.value.kind)


@both_ways
@pytest.mark.parametrize(
    "said",
    [
        {"content": "", "refusal": "Not 7."},
        {"content": "It is 7.", "refusal": "Not 7."},
        {"content": REFUSAL["content"]},
    ],
)
async def test_a_chat_refusal_scores_0_whatever_its_words_and_goes_back_as_it_came(said, stream, out):
    body = BODIES["openai"]("") | {"choices": [{"message": said, "finish_reason": "stop"}]}

    def answer(request):
        if stream:
            return streamed([{"choices": [{"delta": said, "finish_reason": "stop"}]}])
        return sent("openai", body, request)

    tasks = [{"prompt": "Which?", "answer": 7, "follow_ups": ["Please?"]}]
    async with Server(answer) as server:
        (rollout,) = await run(out, server, "openai", {"tasks": tasks}, stream=stream)
    assert (rollout.reward, rollout.trajectory.completion) == (0, "")
    assert rollout.trajectory.turns[-1].reasoning.endswith("Refusal: Not 7.")
    returned = server.bodies[-1]["messages"][1]
    assert (
        said["refusal"] == returned["refusal"]
        if "refusal" in said
        else said["content"] == returned["content"]
    )


@every_api
@both_ways
async def test_another_apis_answer_is_no_reply(api, stream):
    with pytest.raises(RetryLater):
        await call(api, plain("openai"), stream=stream)


@every_api
async def test_a_stream_that_breaks_off_anywhere_is_no_reply(api):
    events = list(EVENTS[api](BODIES[api]("12", call=True)))
    needed = len(events) - (api == "anthropic")  # message_stop adds nothing
    lengths = iter(range(needed))
    async with calling(api, lambda _: streamed(events[: next(lengths)]), stream=True) as (policy, _):
        for _ in range(needed):
            with pytest.raises(RetryLater):
                await policy.generate(ASK, (), Episode())


@pytest.mark.parametrize(
    ("api", "error", "kind"),
    [
        ("anthropic", {"error": {"type": "overloaded_error", "message": "Busy"}}, "overloaded"),
        ("anthropic", {"error": {"type": "invalid_request_error", "message": "No"}}, "bad_request"),
        ("anthropic", {"error": {"type": "billing_error", "message": "No"}}, "quota"),
        ("responses", {"code": "server_error", "message": "No"}, "server_error"),
        ("responses", {"error": {"code": "invalid_prompt", "message": "No"}}, "bad_request"),
    ],
)
async def test_an_error_inside_a_stream(api, error, kind):
    events = list(EVENTS[api](BODIES[api]("1")))
    events[-1] = {"type": "error", **error}
    with pytest.raises((RetryLater, Refused, StopRun)) as raised:
        await call(api, lambda _: streamed(events), stream=True)
    assert raised.value.kind == kind


async def test_anthropics_spending_cap_is_not_throttling():
    details = {"error_code": "enforced_spend_limit_reached"}
    with pytest.raises(StopRun, match="spent"):
        await call("anthropic", lambda _: refusal(429, type="rate_limit_error", details=details))


@every_api
async def test_a_run_has_seeds_retries_and_replicas(out, api):
    def answer(request):
        return refusal(529) if len(server.bodies) == 1 else plain(api)(request)

    async with Server(answer) as server:
        urls = [f"http://127.0.0.1:{unused_port()}/v1", f"{server.url}/v1"]
        rollouts = await run(
            out, server, api, {"rollouts_per_task": 3}, base_url=urls, sampling=LIMIT | {"seed": 1}
        )
    assert [rollout.reward for rollout in rollouts] == [1] * 3
    assert len({body["seed"] for body in server.bodies if "Say OK" not in str(body)}) == 3


@every_api
async def test_a_limit_that_leaves_no_room_stops_the_run(out, api):
    async with Server(lambda _: refusal(400, "input length and `max_tokens` exceed context limit")) as server:
        with pytest.raises(StopRun, match="exceed context limit"):
            await run(out, server, api)
    assert not list(read_rollouts(out))


async def test_the_brief_probe_gives_way_to_a_thinking_budget():
    def answer(request):
        too_low = request["max_tokens"] <= request["thinking"]["budget_tokens"]
        return (
            refusal(400, "`max_tokens` must be greater than `thinking.budget_tokens`")
            if too_low
            else ok(request)
        )

    ok, sampling = (
        plain("anthropic"),
        {"max_tokens": 2000, "thinking": {"type": "enabled", "budget_tokens": 1024}},
    )
    async with calling("anthropic", answer, sampling=sampling) as (policy, server):
        assert (await policy.probe(brief=True)).text == "1"
    assert [body["max_tokens"] for body in server.bodies] == [16, 2000]


@every_api
async def test_each_vendors_default_key_stays_with_it(api, monkeypatch):
    for vendor in ("OPENAI", "ANTHROPIC"):
        monkeypatch.setenv(f"{vendor}_API_KEY", f"key-of-{vendor}")
        monkeypatch.delenv(f"{vendor}_BASE_URL", raising=False)
    _, server = await call(api, plain(api))
    given = [server.headers[0].get(name) for name in ("x-api-key", "Authorization")]
    assert given == (["key-of-ANTHROPIC", None] if api == "anthropic" else [None, "Bearer key-of-OPENAI"])
    monkeypatch.setattr(keys, "is_loopback", lambda host: False)
    with pytest.raises(StopRun, match="goes only to"):
        await call(api, lambda _: refusal(401))
    _, server = await call(api, plain(api))
    assert "key-of" not in str(server.headers)


@pytest.mark.parametrize("path", ["", "/v1/", "/v1/messages"])
async def test_anthropics_base_url_is_taken_in_each_usual_form(path):
    _, server = await call("anthropic", plain("anthropic"), path=f"/team{path}")
    assert server.targets == ["/team/v1/messages"]


async def test_secret_headers_and_parameters_are_sent_and_never_stored(out, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "the-default-key")
    monkeypatch.setenv("TEAM_KEY", "first-secret-value")
    monkeypatch.setenv("CODE", "second+secret/value=")
    headers = {"authorization": {"env": "TEAM_KEY", "prefix": "Token "}, "X-Team": 7}
    query = {"api-version": "preview", "code": {"env": "CODE"}}

    def answer(request):
        echo = f"{dict(server.headers[-1])} {server.targets[-1]}"
        return plain("responses")(request) if "Say OK" in str(request) else refusal(400, echo)

    async with Server(answer) as server:
        settings = {"base_url": f"{server.url}/v1?a=b", "headers": headers, "query": query}
        (rollout,) = await run(out, server, "responses", {"max_failure_rate": 1}, **settings)
    assert server.targets[0] == "/v1/responses?a=b&api-version=preview&code=second%2Bsecret/value%3D"
    assert server.headers[0].getall("Authorization") == ["Token first-secret-value"]
    assert "'X-Team': '7'" in rollout.error.message
    assert not [file for file in out.rglob("*") if file.is_file() and b"secret-val" in file.read_bytes()]
    assert "second" not in rollout.error.message


@pytest.mark.parametrize(
    ("policy", "problem"),
    [
        ({"type": "anthropic"}, "sampling.*needs a token limit"),
        ({"type": "completions"}, "sampling.*needs a token limit"),
        ({"type": "responses", "sampling": {"max_output_token": 1}}, "max_output_tokens"),
        ({"type": "responses", "tokens": "vllm"}, "tokens: unknown key"),
        ({"type": "responses", "sampling": {"response_format": "json"}}, "response_format"),
        ({"type": "responses", "sampling": {"stop": [1]}}, "stop"),
        ({"headers": {"api-key": "abc"}}, "api-key.*env: VARIABLE"),
        ({"headers": {"X-Team": "${TEAM}"}}, "X-Team.*env: VARIABLE"),
        ({"headers": {"X-Team": "a\nb"}}, "X-Team.*one line"),
        ({"headers": {"X Team": "a"}}, "X Team"),
        ({"headers": {"X-Team": "a", "x-team": "b"}}, "twice"),
        ({"headers": {"X-Team": {"env": "NOT_SET_ANYWHERE"}}}, "headers.X-Team names NOT_SET_ANYWHERE"),
        ({"query": {"key": "abc"}}, "query.key"),
    ],
)
async def test_bad_settings_are_named(out, policy, problem):
    policy = {"base_url": f"http://127.0.0.1:{unused_port()}/v1", "model": "m"} | policy
    with pytest.raises(ConfigError, match=problem):
        await Orchestrator(out=out, policy=policy, tasks=sums(1), graders="numeric").run()


@pytest.mark.parametrize(
    "example", re.findall(r"```yaml\n(.*?)```", (ROOT / "docs/model-apis.md").read_text(), re.DOTALL)
)
async def test_the_examples_in_the_docs_play(out, example, monkeypatch):
    for variable in re.findall(r"env: (\w+)", example):
        monkeypatch.setenv(variable, "a-secret")
    api = yaml.safe_load(example)["policy"].get("type", "openai")
    async with Server(plain(api)) as server:
        job = yaml.safe_load(re.sub(r"https?://[^/\s]+", server.url, example))
        await Orchestrator(out=out, tasks=sums(1), graders="numeric", **job).run()
    assert [rollout.reward for rollout in read_rollouts(out)] == [1]
    assert ("a-secret" in str(server.headers)) == ("env:" in example)
    assert server.targets[0].endswith("?api-version=2024-10-21") == ("query:" in example)


@every_api
async def test_a_judge_may_speak_any_api(out, api):
    async with Server(plain(api, "[[7]]")) as server:
        judge = {"type": "judge", "prompt": "Rate {{ completion }}", "verdict": r"\[\[(\d)\]\]"}
        judge["policy"] = server.policy(type=api, sampling=LIMIT)
        await Orchestrator(out=out, policy=lambda messages: "1", tasks=sums(1), graders=[judge]).run()
    assert [rollout.reward for rollout in read_rollouts(out)] == [0.7]


@pytest.mark.parametrize(
    ("more", "expected"),
    [
        ({"total_tokens": 35}, (15, 0, 6)),
        ({"prompt_cache_hit_tokens": 8, "reasoning_tokens": 2}, (9, 8, 2)),
        ({"prompt_tokens_details": {"cached_tokens": 99}, "completion_tokens_details": None}, (9, 20, 0)),
    ],
)
async def test_other_servers_ways_to_count_shares(more, expected):
    usage = {"prompt_tokens": 20, "completion_tokens": 9} | more
    reply, _ = await call("openai", lambda _: web.json_response(BODIES["openai"]("1") | {"usage": usage}))
    assert (reply.completion_tokens, reply.cached_tokens, reply.reasoning_tokens) == expected


@pytest.mark.parametrize(("spare", "stop"), [(0, "length"), (1, None), (-1, None), (None, None)])
async def test_a_response_that_filled_llama_cpps_context_was_cut_off(out, spare, stop):
    class Llama(Scripted):
        def _routes(self):
            return [web.get("/props", self.props), *super()._routes()]

        async def props(self, request):
            if spare is None:
                return web.Response(status=404)
            return web.json_response({"default_generation_settings": {"n_ctx": 512 + spare}})

    body = response("1") | {"usage": {"input_tokens": 500, "output_tokens": 12}}
    async with Llama(lambda request: sent("responses", body, request)) as server:
        policy = server.policy(type="responses")
        await Orchestrator(out=out, tasks=sums(1), policy=policy, graders="numeric").run()
    (played,) = read_rollouts(out)
    assert played.trajectory.stop_reason == (stop or "done")


def test_a_tool_s_error_reaches_anthropic_and_no_server_that_would_refuse_the_field():
    result = {"type": "tool_result", "tool_use_id": "a", "content": "No such file", "is_error": True}
    asked = MessagesRequest(json.dumps({"messages": [{"role": "user", "content": [result]}]}).encode(), "id")
    assert MessagesApi().write_request({}, asked.messages, (), None)["messages"][0]["content"][0]["is_error"]
    for api in (ChatApi(), ResponsesApi()):
        assert "is_error" not in json.dumps(api.write_request({}, asked.messages, (), None))
