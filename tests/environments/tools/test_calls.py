import asyncio
import sys
import threading

import pytest

from orchestrator import ConfigError, Refused, Reply, RetryLater, StopRun, Task
from orchestrator.environments.tools.calls import MAX_CALLS


def add(a: int, b: int = 0) -> int:
    return a + b


def outcomes(step):
    pairs = zip(step.observation, step.info["tool_calls"], strict=True)
    return [(record["error"], message["content"]) for message, record in pairs]


async def test_calls_run_together_and_answer_in_order(start, calls):
    # Each call can finish only while the other two are under way, and the loop is free.
    threads, loop_ran = threading.Barrier(2), threading.Event()

    def blocking(word: str):
        threads.wait()
        loop_ran.wait()
        return word

    async def quick():
        loop_ran.set()
        return "c"

    session = await start(blocking, quick)
    step = await session.step(calls(("blocking", {"word": "a"}), ("blocking", {"word": "b"}), ("quick", "")))

    assert step.observation == [
        {"role": "tool", "tool_call_id": f"c{n}", "content": text} for n, text in enumerate("abc")
    ]
    assert step.info["tool_calls"][2] == {"id": "c2", "name": "quick", "error": None}
    assert (step.done, step.reward) == (False, None)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ('{"a": 1', "not valid JSON"),
        ('{"a": NaN}', "not valid JSON"),
        ('{"a": 1e999}', "not valid JSON"),
        ('{"a": "\\ud800"}', "not valid JSON"),
        ('{"a": "\ud800"}', "a: Input should be a valid integer"),
        ("[1]", "one JSON object"),
        ("{}", "a: Field required"),
        ('{"a": 1, "c": 2}', "c: Extra inputs"),
        pytest.param('{"a":' + "[" * 40 + "]" * 40 + "}", "nested", id="deep"),
        pytest.param("[" * 100_000, "nested", id="very deep"),
    ],
)
async def test_bad_arguments_go_back_to_the_model(start, calls, arguments, words):
    session = await start(add)
    (error, text), good = outcomes(await session.step(calls(("add", arguments), ("add", {"a": 1}))))
    assert (error, good) == ("bad_arguments", (None, "1"))
    assert text.startswith("Error: ") and words in text


async def test_an_unknown_tool_is_told_the_known_ones(start, calls):
    step = await (await start(add)).step(calls(("sum", {})))
    assert outcomes(step) == [("unknown_tool", "Error: there is no tool 'sum'. Choose from: add.")]


@pytest.mark.parametrize("kind", [ValueError, SystemExit, TimeoutError, asyncio.CancelledError])
async def test_an_exception_is_the_calls_result(start, calls, kind):
    def blocking():
        raise kind("no")

    async def awaited():
        raise kind("no")

    step = await (await start(blocking, awaited)).step(calls(("blocking", {}), ("awaited", {})))
    assert outcomes(step) == [("exception", f"Error: {kind.__name__}: no")] * 2


async def test_late_tools_time_out_even_if_they_will_not_stop(start, calls):
    release, cancelled, let_go = threading.Event(), asyncio.Event(), asyncio.Event()

    def stuck():
        release.wait()

    async def stubborn():
        try:
            await asyncio.Event().wait()
        finally:
            cancelled.set()
            await let_go.wait()

    async def ready():
        return "yes"

    session = await start(stuck, stubborn, ready, call_timeout_s=0.05)
    step = await session.step(calls(("stuck", {}), ("stubborn", {}), ("ready", {})))
    await cancelled.wait()
    release.set()
    let_go.set()
    assert outcomes(step) == [("timeout", "Error: the tool gave no result within 0.05 s.")] * 2 + [
        (None, "yes")
    ]


@pytest.mark.parametrize("kind", [StopRun, RetryLater, Refused, None])
async def test_a_fault_or_a_cancelled_step_cancels_the_other_calls(start, calls, kind):
    cancelled = asyncio.Event()

    async def waits():
        try:
            await asyncio.Event().wait()
        finally:
            cancelled.set()

    async def ends():
        if kind:
            raise kind("not the model's doing")
        step.cancel()

    session = await start(waits, ends)
    step = asyncio.create_task(session.step(calls(("waits", {}), ("ends", {}))))
    with pytest.raises(kind or asyncio.CancelledError):
        await step
    await cancelled.wait()


async def test_the_gravest_fault_wins(start, calls):
    async def fail(stop: bool):
        raise (StopRun if stop else RetryLater)("no")

    with pytest.raises(StopRun):
        await (await start(fail)).step(calls(("fail", {"stop": False}), ("fail", {"stop": True})))


async def test_results_and_errors_are_cut(start, calls):
    def repeat(n: int, fail: bool = False):
        return sys.exit("x" * n) if fail else "x" * n

    session = await start(repeat, max_result_chars=10)
    step = await session.step(
        calls(*(("repeat", a) for a in ({"n": 10}, {"n": 11}, {"n": 81, "fail": True})))
    )
    assert outcomes(step) == [
        (None, "x" * 10),
        (None, "x" * 10 + "\n[cut: only the first 10 of 11 characters are shown]"),
        ("exception", "Error: Sys\n[cut: only the first 10 of 100 characters are shown]"),
    ]
    assert [record.get("cut") for record in step.info["tool_calls"]] == [None, True, True]


async def test_calls_over_the_limit_are_answered_but_not_run(start, calls):
    ran = []

    async def note(n: int):
        ran.append(n)

    step = await (await start(note)).step(calls(*(("note", {"n": n}) for n in range(MAX_CALLS + 2))))
    assert ran == list(range(MAX_CALLS))
    assert [error for error, _ in outcomes(step)] == [None] * MAX_CALLS + ["too_many_calls"] * 2


@pytest.mark.parametrize(
    ("value", "text"), [(None, "null"), ({"é": (1,)}, '{"é":[1]}'), (b"a\xff", "a�"), (float("inf"), "inf")]
)
async def test_results_become_text(start, calls, value, text):
    assert outcomes(await (await start(lambda: value)).step(calls(("lambda", {})))) == [(None, text)]


async def test_a_reply_without_calls_gets_the_follow_ups_and_then_ends(start, calls):
    session = await start(add)
    await session.reset(Task(id="t", follow_ups=["And now?"]))
    await session.step(calls(("add", {"a": 1})))
    first, second = await session.step(Reply("1")), await session.step(Reply("2"))
    assert (first.observation, first.done, second.observation, second.done) == ("And now?", False, None, True)


async def test_names_are_distinct(start):
    with pytest.raises(ConfigError, match="two tools named add"):
        await start(add, "operator:add")
