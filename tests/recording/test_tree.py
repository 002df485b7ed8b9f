"""The recorder, as the gateway calls it, in front of a model that appends to the ids it is given."""

import asyncio
import copy
import json
import random
from types import SimpleNamespace

import pytest

from orchestrator import Refused, Reply, Rollout, StopReason, Task, Trajectory
from orchestrator.calls.usage import TokenCounts
from orchestrator.ledger.bodies import decode_trajectory, encode_trajectory
from orchestrator.ledger.token_events import events_of
from orchestrator.policies.base import Episode, Options
from orchestrator.policies.tokens import held_ids
from orchestrator.recording.agent_recorder import AgentRecorder, EpisodeOver
from orchestrator.recording.matching import key_of
from orchestrator.recording.recorder import RecordedPolicy
from orchestrator.telemetry.stats import Telemetry
from orchestrator.trainers import records
from orchestrator.trainers.verl import to_outputs
from orchestrator.util.secrets import Secrets

ARGUMENTS = '{ "b":1,  "a": 2}'
TOOLS = [{"type": "function", "function": {"name": "add"}}]


class Model:
    """Each reply is the next of `script`, or else a numbered text. Its one id is 1000 plus its number."""

    def __init__(self, script):
        self.script, self.read, self.prompts, self.seeds = list(script), [], {}, []
        self.stage = SimpleNamespace(note=lambda *_: None)

    async def generate(self, messages, tools, episode):
        number, held = len(self.read), held_ids(episode)
        self.read.append([message | episode.opaque.get(at, {}) for at, message in enumerate(messages)])
        self.seeds.append(episode.seed(0))
        reply = self.script.pop(0) if self.script else Reply(f"reply {number} \n")
        await asyncio.sleep(0)
        if isinstance(reply, Exception):
            raise reply
        last = max((at for at, m in enumerate(messages) if held and m["role"] == "assistant"), default=-1)
        self.prompts[1000 + number] = held + [len(str(m)) % 256 for m in messages[last + 1 :]]
        reply.prompt_ids, reply.completion_ids = self.prompts[1000 + number], [1000 + number]
        reply.logprobs, reply.completion_tokens = [-1.0 - number], 1
        if reply.reasoning:
            episode.opaque[len(messages)] = {"signed": reply.reasoning}
        return reply


def recording(*script, max_turns=1000, max_tokens=None):
    model, config = Model(script), SimpleNamespace(max_tokens=max_tokens, refuses_token_mismatch=False)
    episode = Episode()
    episode.sample = 0
    policy = RecordedPolicy(model, config, TokenCounts(), Telemetry(Secrets()))
    return AgentRecorder(policy, episode, max_turns), model


def user(text):
    return {"role": "user", "content": text}


def said(text, *calls, **more):
    return {"role": "assistant", "content": text, **({"tool_calls": list(calls)} if calls else {}), **more}


def call(id_="c1", arguments=ARGUMENTS):
    return {"id": id_, "type": "function", "function": {"name": "add", "arguments": arguments}}


def result(id_="c1"):
    return {"role": "tool", "tool_call_id": id_, "content": "3"}


def finished(recorder, output=None):
    """As it comes back from the ledger, once each sampled id is known to be where it was sampled."""
    recorder.finish(output)
    trajectory, model = recorder.trajectory, recorder.policy.guarded
    stored = decode_trajectory(encode_trajectory(trajectory, Secrets()), trajectory.task)
    assert stored == trajectory
    lines = [(stored.messages, stored.turns), *((stored.conversation(b), b.turns) for b in stored.branches)]
    contexts = [messages[: turn.message] for messages, turns in lines for turn in turns]
    seen = []
    for record in stored.tokens:
        assert [at for at, bit in enumerate(record.mask) if bit] == [start for _, start, _ in record.spans]
        assert len(record.mask) == len(record.logprobs) == len(record.response_ids)
        for turn, start, _ in record.spans:
            token = record.response_ids[start]
            assert record.prompt_ids + record.response_ids[:start] == model.prompts[token]
            assert record.logprobs[start] == 999 - token
            assert [m["role"] for m in contexts[turn]] == [m["role"] for m in model.read[token - 1000]]
            assert contexts[turn][-1] == model.read[token - 1000][-1]
            seen.append(turn)
    assert sorted(seen) == list(range(len(stored.all_turns)))
    return stored


OWN = said("Adding. \n", call())
PROSE = "Adding.\nCalling tools:\n[{'id': 'c1', 'type': 'function', 'function': {'name': 'add'}}]"
HABITS = {
    "kept": [OWN | {"reasoning_content": "hm"}, result()],
    "reasoning dropped, spacing changed": [said("Adding. \n", call(arguments='{"b": 1, "a": 2}')), result()],
    "keys reordered, text trimmed": [said("Adding.", call(arguments='{"a":2,"b":1}')), result()],
    "text dropped": [said(None, call()), result()],
    "reasoning as a message": [said("<think>\nhm\n</think>"), said("Adding."), said(None, call()), result()],
    "ids of its own": [said("Adding.", call("mine", '{"a":2,"b":1}')), result("mine")],
    "retold in prose": [said([{"type": "text", "text": PROSE}]), user([{"type": "text", "text": "3"}])],
}


@pytest.mark.parametrize("habit", HABITS)
async def test_the_model_gets_its_turn_back_as_it_wrote_it(habit):
    recorder, model = recording(Reply("Adding. \n", "hm", [call()]))
    marked = user([{"type": "text", "text": "Add.", "cache_control": {"type": "ephemeral"}}])
    await recorder.call([marked], TOOLS)
    second = await recorder.call([user("Add."), *HABITS[habit]], copy.deepcopy(TOOLS))
    await recorder.call([user("Add."), *HABITS[habit], said(second.text.strip()), user("Sure?")], TOOLS)
    first = user([{"type": "text", "text": "Add."}])
    assert model.read[2] == [first, OWN | {"signed": "hm"}, result(), said(second.text), user("Sure?")]
    trajectory = finished(recorder)
    assert (len(trajectory.turns), trajectory.branches, len(trajectory.tokens)) == (3, [], 1)
    assert (trajectory.tools, trajectory.turns[0].reasoning, events_of(trajectory)) == (TOOLS, "hm", None)


async def test_a_reply_that_the_agent_rewrote_is_read_as_rewritten():
    recorder, model = recording(Reply("It is 4."))
    await recorder.call([user("Add.")])
    await recorder.call(rewritten := [user("Add."), said("It is 5."), user("Sure?")])
    trajectory = finished(recorder)
    assert (model.read[1], [turn.message for turn in trajectory.turns]) == (rewritten, [3])
    assert trajectory.conversation(trajectory.branches[0]) == [user("Add."), said("It is 4.")]


async def test_an_example_that_equals_a_reply_is_not_taken_for_it():
    recorder, model = recording(Reply("4", "hm"))
    await recorder.call([user("2 + 2")])
    await recorder.call(examples := [user("1 + 3"), said("4"), user("5 + 5")])
    assert model.read[1] == examples


async def test_a_call_id_that_comes_again_is_told_apart_by_its_arguments():
    recorder, model = recording(*(Reply(tool_calls=[call(arguments=f'{{"a": {n}}}')]) for n in (1, 2)))
    await asyncio.gather(recorder.call([user("Add.")]), recorder.call([user("Add.")]))
    await recorder.call([user("Add."), said("", call(arguments='{"a":1}')), result()])
    assert model.read[2][1] == said("", call(arguments='{"a": 1}'))
    assert len(set(model.seeds)) == 3


async def test_after_compaction_the_turns_that_are_kept_are_still_the_models_own():
    recorder, model = recording(Reply("Adding. \n", "hm", [call()]))
    await recorder.call([user("Add.")], TOOLS)
    await recorder.call([user("Summary."), said("Adding.", call(arguments='{"a":2,"b":1}')), result()], TOOLS)
    trajectory = finished(recorder)
    assert model.read[1][1] == OWN | {"signed": "hm"}
    assert (len(trajectory.turns), json.loads(events_of(trajectory))) == (1, {"branch": 1})


async def test_other_tools_go_on_with_the_conversation_but_split_its_record():
    recorder, _ = recording()
    first = await recorder.call([user("Add.")])
    await recorder.call([user("Add."), said(first.text), user("Use this.")], TOOLS)
    trajectory = finished(recorder)
    assert (len(trajectory.turns), json.loads(events_of(trajectory))) == (2, {"split": 1})
    assert recorder.policy.telemetry.token_records == {"split": 1}


@pytest.mark.parametrize(
    ("output", "main", "completion"),
    [(None, "Title?", "reply 2 \n"), ("reply 0", "Add.", "reply 0"), ("42", "Title?", "42")],
)
async def test_the_main_line_is_where_the_answer_came_from(output, main, completion):
    recorder, _ = recording()
    first = await recorder.call([user("Add.")])
    await recorder.call([user("Add."), said(first.text), user("Sure?")])
    await recorder.call([user("Title?")])
    trajectory = finished(recorder, output)
    assert (trajectory.messages[0], trajectory.completion) == (user(main), completion)
    assert (len(trajectory.turns), len(trajectory.branches)) == (2 if main == "Add." else 1, 1)


async def test_a_discarded_reply_is_a_record_of_its_own_and_every_trainer_can_read_it():
    recorder, _ = recording()
    history = [user("Add."), said((await recorder.call([user("Add.")])).text), user("Again.")]
    await recorder.call(history)
    await recorder.call(history)
    trajectory = finished(recorder)
    (branch,) = trajectory.branches
    assert (branch.parent, branch.shared, branch.messages) == (None, 3, [said("reply 1 \n")])
    rollout = Rollout(id="r", task=trajectory.task, sample=0, variant="v", status="scored", reward=3)
    rollout.trajectory, rollout.turn_rewards = trajectory, [1, 2]
    assert [m["content"][:7] for m in records.replies(trajectory)] == ["reply 0", "reply 2", "reply 1"]
    found = [(row["reward_score"], row["extra_fields"]["turn_scores"]) for row in to_outputs(rollout)]
    assert found == [(3, [0]), (3, [1, 2])]


@pytest.mark.parametrize("seed", range(30))
async def test_whatever_an_agent_does_each_id_is_trained_on_once_where_it_was_sampled(seed):
    rng = random.Random(seed)
    calls = [Reply(tool_calls=[call(f"c{n % 3}", f'{{"a": {n}}}')]) for n in range(20)]
    recorder, model = recording(*(rng.choice([own, Reply("same"), Reply(f"{own}")]) for own in calls))
    histories = [[user("Go.")]]

    async def go_on():
        history = rng.choice(histories[-3:])
        history = rng.choice([history] * 4 + [[user("Summary."), *history[-2:]], [user("Help.")]])
        reply = await recorder.call(copy.deepcopy(history), rng.choice([[]] * 9 + [TOOLS]))
        answer = result(reply.tool_calls[0]["id"]) if reply.tool_calls else user(rng.choice("ab"))
        histories.append([*history, said(reply.text, *reply.tool_calls), answer])
        return history

    sent = []
    for _ in range(8):
        sent += await asyncio.gather(*(go_on() for _ in range(rng.randint(1, 2))))
    assert model.read == sent
    assert len(finished(recorder, rng.choice([None, "same"])).all_turns) == len(sent)


@pytest.mark.parametrize("seed", range(30))
async def test_going_on_from_the_latest_request_gives_what_a_walk_from_the_start_does(seed, monkeypatch):
    async def play():
        rng = random.Random(seed)
        calls = [Reply("Adding. \n", tool_calls=[call(f"c{n}"), call(f"d{n}")]) for n in range(40)]
        recorder, model = recording(*(rng.choice([own, Reply(f"{own} ")]) for own in calls))
        histories = [[user("Go.")]]

        async def go_on():
            history = rng.choice([histories[-1]] * 6 + [rng.choice(histories)])
            reply = await recorder.call(copy.deepcopy(history))
            own = [call(rng.choice(["", "my "]) + made["id"]) for made in reply.tool_calls]
            copied = rng.choice([[said(reply.text, *own)], [said(reply.text.strip()), said(None, *own)]])
            added = [*copied, *([result(made["id"]) for made in own] or [user("More.")])]
            # A request may end anywhere: inside a reply, or between two results.
            for end in rng.choice([[], [], [rng.randrange(len(added)) + 1]]):
                await recorder.call(copy.deepcopy(history + added[:end]))
            histories.append(history + added)

        for _ in range(10):
            await asyncio.gather(*(go_on() for _ in range(rng.choice([1, 1, 2]))))
        return model.read, finished(recorder)

    continued = await play()
    monkeypatch.setattr("orchestrator.recording.tree._adds_a_reply", lambda *_: False)
    assert continued == await play()


async def test_each_message_of_a_growing_conversation_is_matched_once(monkeypatch):
    matched, history = [], [user("Go.")]
    monkeypatch.setattr("orchestrator.recording.tree.key_of", lambda m: matched.append(m) or key_of(m))
    recorder, _ = recording()
    for turn in range(20):
        reply = await recorder.call(copy.deepcopy(history))
        history += [said(reply.text.strip()), user(f"observation {turn}")]
    assert matched == history[:-2:2]


@pytest.mark.parametrize("habit", ["appends", "retries", "restates the time"])
async def test_a_long_history_is_stored_once(habit):
    recorder, _ = recording()
    history = [user("Go.")]
    for turn in range(60):
        history[0] = user(f"It is {turn} o'clock.") if habit == "restates the time" else history[0]
        for _ in range(1 + (habit == "retries")):
            reply = await recorder.call(copy.deepcopy(history))
        history += [said(reply.text.strip()), user(f"observation {turn}:")]
    trajectory = finished(recorder)
    body, _, tokens = encode_trajectory(trajectory, Secrets()).partition(b"\0")
    assert all(body.count(b"observation %d:" % turn) == 1 for turn in range(59))
    assert len(body) < 60 * 500
    assert habit == "restates the time" or len(tokens) < 60 * 150


async def test_a_secret_in_a_branch_is_masked_and_its_ids_are_withheld(monkeypatch):
    monkeypatch.setenv("KEY", key := "sk-0123456789abcdef")
    (secrets := Secrets()).read("KEY")
    recorder, _ = recording()
    await recorder.call([user(key)])
    await recorder.call([user("Add.")])
    recorder.finish(key)
    stored = decode_trajectory(encode_trajectory(recorder.trajectory, secrets), Task(id=""))
    assert (stored.branches[0].messages[0], stored.completion) == (user("[secret]"), "[secret]")
    assert (stored.tokens, stored.tokens_withheld) == ([], True)


async def test_ids_are_withheld_for_a_secret_in_tools_that_the_agent_later_dropped(monkeypatch):
    monkeypatch.setenv("KEY", key := "sk-0123456789abcdef")
    recorder, _ = recording()
    (secrets := recorder.policy.telemetry.secrets).read("KEY")
    first = await recorder.call([user("Add.")], [{"type": "function", "function": {"description": key}}])
    await recorder.call([user("Add."), said(first.text), user("Sure?")])
    recorder.finish()
    stored = decode_trajectory(encode_trajectory(recorder.trajectory, secrets), Task(id=""))
    assert (stored.tokens, stored.tokens_withheld) == ([], True)


async def test_after_a_fault_every_call_raises_it():
    recorder, model = recording(Refused("blocked"))
    for _ in range(2):
        with pytest.raises(Refused, match="blocked"):
            await recorder.call([user("Add.")])
    assert (len(model.read), str(recorder.fault), recorder.over.is_set()) == (1, "blocked", True)


async def test_calls_in_flight_count_towards_max_turns_and_a_cancelled_one_does_not():
    recorder, _ = recording(max_turns=2)
    cancelled = asyncio.create_task(recorder.call([user("Never mind.")]))
    await asyncio.sleep(0)
    cancelled.cancel()
    await asyncio.wait([cancelled])
    ended = await asyncio.gather(*(recorder.call([user(text)]) for text in "abc"), return_exceptions=True)
    assert [type(one) for one in ended] == [Reply, Reply, EpisodeOver]
    trajectory = finished(recorder, "Error 400: I give up")
    assert (trajectory.stop_reason, trajectory.completion) == ("max_turns", "reply 2 \n")


@pytest.mark.parametrize(("asked", "ends"), [(None, True), (100, True), (5, False)])
async def test_only_the_jobs_token_limit_ends_the_episode(asked, ends):
    recorder, _ = recording(Reply("A tit", stop=StopReason.LENGTH), max_tokens=100)
    await recorder.call([user("Title?")], (), Options(max_tokens=asked))
    (second,) = await asyncio.gather(recorder.call([user("Add.")]), return_exceptions=True)
    assert isinstance(second, EpisodeOver) == ends
    assert finished(recorder).stop_reason == ("length" if ends else "done")


@pytest.mark.parametrize(
    ("then", "had_room"),
    [
        ([user("Title?"), said("Sums"), user("Long.")], True),
        ([user("You said Sums")], True),
        ([user("Long.")], False),
    ],
)
async def test_an_overflow_is_a_stop_reason_only_if_the_model_had_a_say_in_it(then, had_room):
    recorder, _ = recording(Reply("Sums"), Reply("too long", stop=StopReason.CONTEXT_OVERFLOW))
    await recorder.call([user("Title?")])
    with pytest.raises(EpisodeOver if had_room else Refused, match="too long"):
        await recorder.call(then)
    expected = ("context_overflow", None) if had_room else (None, "no_room")
    assert (recorder.stop_reason, recorder.fault and recorder.fault.kind) == expected


def test_a_trajectory_without_calls_is_left_as_the_environment_filled_it():
    recorder, _ = recording()
    recorder.finish()
    assert recorder.trajectory == Trajectory(task=Task(id=""), messages=[])


@pytest.mark.parametrize(
    ("output", "stop"),
    [("18", "done"), ("Sums", "length"), ("It says: Sums and", "length"), (None, "length")],
)
async def test_a_title_that_is_cut_off_does_not_cut_off_an_answer_from_another_reply(output, stop):
    recorder, _ = recording(Reply("It is 18."), Reply("Sums and", stop=StopReason.LENGTH), max_tokens=100)
    await recorder.call([user("9 + 9?")], ())
    await recorder.call([user("Title?")], (), Options(max_tokens=4))
    recorder.finish(output)
    assert recorder.trajectory.stop_reason == stop
