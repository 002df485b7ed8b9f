import json

import pytest
from pydantic import ValidationError

from orchestrator import Reply, StopRun, Task
from orchestrator.environments.openenv.config import OpenEnvConfig
from orchestrator.environments.tools.calls import MAX_CALLS
from orchestrator.errors import Fault

CALL_TOOL = {"type": {"const": "call_tool"}, "tool_name": {"type": "string"}, "arguments": {"type": "object"}}
ECHO = {"name": "echo", "description": "Say it back.", "input_schema": {"type": "object"}}


def calls(*arguments):
    functions = [{"name": "echo", "arguments": text} for text in arguments]
    return Reply(tool_calls=[{"id": f"c{n}", "function": function} for n, function in enumerate(functions)])


def said(*parts, **more):
    content = [{"type": "text", "text": part} if isinstance(part, str) else part for part in parts]
    return {"tool_name": "echo", "error": None, "result": {"content": content, "is_error": False, **more}}


def steps(server):
    return [frame["data"] for frame in server.frames if frame["type"] == "step"]


@pytest.fixture
async def server(scripted):
    return await scripted(CALL_TOOL)


async def test_a_reset_lists_the_tools_and_gives_no_instructions(server, session):
    server.observes({"question": "Why?"})
    server.observes({"tools": [ECHO]}, reward=5)
    step = await session.reset(Task(id="t"))

    function = {"name": "echo", "description": "Say it back.", "parameters": {"type": "object"}}
    assert (step.observation, step.reward) == ("Why?", None)
    assert step.tools == [{"type": "function", "function": function}]
    assert steps(server) == [{"type": "list_tools"}]


@pytest.mark.parametrize(
    ("fields", "keys", "offered"),
    [
        ({"type": {"const": "list_tools"}}, {}, True),
        ({"move": {}}, {"tools": True}, True),
        (CALL_TOOL, {"tools": False}, False),
        (CALL_TOOL, {"action": lambda reply: {}}, False),
        (CALL_TOOL | {"type": {"type": "string"}}, {}, False),
        (CALL_TOOL | {"note": {}}, {}, False),
    ],
)
async def test_which_servers_are_tool_environments(scripted, build, fields, keys, offered):
    server = await scripted(fields)
    session = await build(server, **keys).open()
    server.observes()
    server.observes({"tools": [ECHO]})
    assert bool((await session.reset(Task(id="t"))).tools) is offered


async def test_calls_go_in_order_until_one_ends_the_episode(server, session):
    server.observes(said("a"), reward=0.25, metadata={"hidden": 1})
    server.observes(said("b"))
    server.observes(said("c"), reward=True, done=True)
    step = await session.step(calls('{"n": 1}', "{oops", "", '{"n": 3}', '{"n": 4}'))

    assert [action["arguments"] for action in steps(server)] == [{"n": 1}, {}, {"n": 3}]
    assert (step.reward, step.done) == (1.25, True)
    assert [message["tool_call_id"] for message in step.observation] == ["c0", "c1", "c2", "c3", "c4"]
    records = step.info["tool_calls"]
    assert [record["error"] for record in records] == [None, "bad_arguments", None, None, "episode_over"]
    assert records[0] == {
        "id": "c0",
        "name": "echo",
        "error": None,
        "reward": 0.25,
        "metadata": {"hidden": 1},
    }
    assert "hidden" not in json.dumps(step.observation)


@pytest.mark.parametrize(
    ("observation", "error", "text"),
    [
        (said("a", {"type": "image", "data": "AAAA"}, "b"), None, "a\n[image not shown]\nb"),
        (said({"type": "resource", "resource": {"uri": "a:b", "text": "inside"}}), None, "inside"),
        (said(data=[]), None, "[]"),
        (said("no", is_error=True), "exception", "Error: no"),
        (said("a") | {"turns_left": 2}, None, 'a\n{"turns_left":2}'),
        ({"result": {"content": ["the user's own"]}}, None, '{"content":["the user\'s own"]}'),
        ({"result": None, "error": {"error_type": "timeout", "message": "slow"}}, "timeout", "Error: slow"),
        ({"error": "broke"}, "exception", "Error: broke"),
    ],
)
async def test_results_become_text(server, session, observation, error, text):
    server.observes(observation)
    step = await session.step(calls("{}"))
    assert (step.info["tool_calls"][0]["error"], step.observation[0]["content"]) == (error, text)
    assert (step.reward, step.done) == (None, False)


async def test_an_observation_function_writes_the_result(server, build):
    session = await build(server, observation=lambda fields: fields["tool_name"].upper()).open()
    server.observes(said("a"))
    assert (await session.step(calls("{}"))).observation[0]["content"] == "ECHO"


async def test_a_reply_without_calls_ends_the_episode_unsent(server, session):
    step = await session.step(Reply("The answer is 4."))
    assert (step.done, step.reward, steps(server)) == (True, None, [])


async def test_calls_over_the_limit_are_not_sent(server, session):
    step = await session.step(calls(*["{}"] * (MAX_CALLS + 1)))
    assert (len(steps(server)), step.info["tool_calls"][-1]["error"]) == (MAX_CALLS, "too_many_calls")


async def test_a_crash_midway_is_a_fault_and_not_a_partial_reward(server, session):
    server.observes(said("a"), reward=1)
    server.fails("EXECUTION_ERROR")
    with pytest.raises(Fault, match="call_tool failed with EXECUTION_ERROR"):
        await session.step(calls("{}", "{}"))


@pytest.mark.parametrize(("tools", "words"), [([], "lists no tools: it broke"), ([{}], "malformed")])
async def test_no_episode_is_played_without_its_tools(server, session, tools, words):
    server.observes()
    server.observes({"tools": tools, "metadata": {"error": "it broke"}})
    with pytest.raises(Fault, match=words):
        await session.reset(Task(id="t"))


async def test_forcing_tools_on_another_server_stops_the_run(simulated, build):
    session = await build(await simulated(), tools=True).open()
    with pytest.raises(StopRun, match=r"Set environment\.tools to false"):
        await session.reset(Task(id="t"))


def test_tools_and_an_action_function_exclude_each_other():
    with pytest.raises(ValidationError, match="Remove one"):
        OpenEnvConfig(type="openenv", url="http://127.0.0.1:1", tools=True, action="a.py:b")
