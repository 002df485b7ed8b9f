"""Parsing only the new messages of a request gives what parsing all of it does."""

import json
import random

import pytest

from orchestrator.gateway.reading import RequestReader
from orchestrator.policies.apis.base import BadRequest
from orchestrator.policies.apis.chat.serving import ChatRequest

CALL = {"id": "c", "type": "function", "function": {"name": "add", "arguments": {"messages": []}}}
GOOD = [
    {"role": "user", "content": 'é "messages":[{}] \\'},
    {"role": "developer", "content": [{"type": "text", "text": "Be brief."}]},
    {"role": "user", "content": [{"type": "image_url", "image_url": "data:,"}], "name": "ann"},
    {"role": "assistant", "content": None, "tool_calls": [CALL]},
    {"role": "tool", "content": "3", "tool_call_id": "c"},
]
ODD = [
    {"role": "user", "content": "half \ud83d"},
    {"role": "user", "content": "x", "weight": float("nan")},
    {"role": "user", "content": [{"type": "image_url", "image_url": 1}]},
    {"role": "judge"},
    {"content": "no role"},
    7,
]
LAYOUTS = [{}, {"separators": (",", ":")}, {"indent": 2}]


def outcome(read, *args):
    try:
        return vars(read(*args))
    except BadRequest as error:
        return str(error)


@pytest.mark.parametrize("seed", range(40))
def test_any_series_of_requests_is_read_as_each_is_alone(seed):
    rng, reader, history = random.Random(seed), RequestReader(), []
    layout = rng.choice(LAYOUTS)
    for _ in range(40):
        history = rng.choice([history] * 8 + [history[:-1], history[1:], []])
        history = history + rng.choices(GOOD, k=rng.randrange(3))
        messages = history + rng.choice([[]] * 8 + [[rng.choice(ODD)]])
        fields = [("messages", messages), ("model", rng.choice("ab")), ("max_tokens", rng.randrange(20))]
        fields += rng.choice([[]] * 4 + [[("metadata", {"messages": history})], [('"messages', history)]])
        rng.shuffle(fields)
        body = json.dumps(dict(fields), **layout).encode()
        twice, cut = body[:-1] + b',"messages":[{"role":"user"}]}', rng.randrange(len(body))
        body = rng.choice([body] * 12 + [twice, body[:cut], body[:cut] + body[cut + 1 :]])
        call_id = rng.randbytes(12).hex()
        assert outcome(reader.read, ChatRequest, body, call_id) == outcome(ChatRequest, body, call_id)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_messages_that_a_request_repeats_are_not_parsed_again(layout):
    reader, earlier = RequestReader(), []
    for count in range(1, len(GOOD) + 1):
        body = json.dumps({"model": "m" * count, "messages": GOOD[:count], "stream": True}, **layout)
        messages = reader.read(ChatRequest, body.encode(), f"id{count}").messages
        assert list(map(id, messages[:-1])) == list(map(id, earlier))
        earlier = messages
