"""Turns a chat completion into a `Reply`, and our messages into a request's. No I/O."""

from collections.abc import AsyncIterable, Mapping
from typing import Any

from orchestrator.policies import finish_reasons
from orchestrator.policies.apis.base import Api, Json, add_shares, check_silence, count
from orchestrator.policies.apis.chat.stream import read_stream
from orchestrator.policies.apis.content import is_json_object
from orchestrator.policies.base import ReplyWithOpaque, Tools
from orchestrator.types import Message, Reply, text_of

# What a server adds to a message beyond these is its own, and goes back to it.
_NOT_OPAQUE = frozenset(
    ("role", "content", "tool_calls", "function_call", "refusal", "annotations", "audio", "index", "channel")
)
_PLAIN_USAGE = frozenset(("prompt_tokens", "completion_tokens", "total_tokens"))
_TEXT_PARTS = ("text", "output_text")
_REASONING_PARTS = ("thinking", "reasoning", "reasoning_text", "redacted_thinking")


class ChatApi(Api):
    path = "/chat/completions"
    answer_name = "a chat completion"
    limit_keys = ("max_completion_tokens", "max_tokens")

    def write_request(
        self, settings: Json, messages: list[Message], tools: Tools, opaque: Mapping[int, Message] | None
    ) -> Json:
        body = {**settings, "messages": for_the_wire(messages, opaque)}
        if tools:
            body["tools"] = tools
        return body

    async def read_stream(self, chunks: AsyncIterable[bytes]) -> Json:
        return await read_stream(chunks)

    def read_reply(self, answer: Json, settings: Json) -> Reply:
        return parse(answer)


def parse(completion: dict[str, Any]) -> Reply:
    """Raises a `Fault` if the reply is not known to be the model's, or a built-in error for a wrong shape."""
    choice = completion["choices"][0]
    finish = choice.get("finish_reason")
    stop = finish_reasons.stop_reason(finish) if finish else None
    # A gateway may report as "stop" what its upstream did not.
    if native := choice.get("native_finish_reason"):
        if fault := finish_reasons.known_fault(native):
            raise fault
        stop = stop or finish_reasons.KNOWN.get(native.lower())
    message = choice["message"]
    opaque = {key: value for key, value in message.items() if key not in _NOT_OPAQUE and value is not None}
    reasoning = message.get("reasoning_content") or message.get("reasoning")
    if refusal := message.get("refusal"):
        opaque["refusal"] = refusal
    if not isinstance(text := message.get("content"), str):
        text, thoughts, refused = _read_parts(text)
        if thoughts is not None or refused:
            reasoning, opaque["content"] = reasoning or thoughts, message["content"]
            refusal = refusal or refused
    reply = ReplyWithOpaque(opaque=opaque) if opaque else Reply()
    reply.text, reply.stop = text, stop
    reply.reasoning = reasoning if reasoning and isinstance(reasoning, str) else None
    written = _add_usage(reply, completion.get("usage") or {})
    if calls := message.get("tool_calls"):
        reply.tool_calls = [dict(call) for call in calls]
    if refusal:
        _withhold_refusal(reply, refusal)
    else:
        check_silence(reply, finish, written)
    return reply


def _withhold_refusal(reply: Reply, words: str) -> None:
    """A refusal is graded as a reply with no text, since its words may hold an answer by chance.

    They are kept with the reasoning, which is stored and never graded.
    """
    reply.reasoning = "\n\n".join(filter(None, (reply.reasoning, reply.text, f"Refusal: {words}")))
    reply.text = ""


def _read_parts(content: Any) -> tuple[str, str | None, str]:
    """The text, the reasoning if any part holds some, and the words of a refusal."""
    if not isinstance(content, list | None):
        raise TypeError(f"its content is of type {type(content).__name__}")
    texts, thoughts, refusals = [], [], []
    for part in content or ():
        kind = part.get("type", "text")
        if kind in _REASONING_PARTS or part.get("thought"):
            thoughts.append(text_of({"content": part.get(kind) or part.get("text") or part.get("summary")}))
        elif kind in _TEXT_PARTS:
            texts.append(part["text"])
        elif kind == "refusal":
            refusals.append(part["refusal"])
        elif kind != "reference":  # a citation
            raise ValueError(f"its content has a part of type {kind!r:.100}")
    return "".join(texts), "".join(thoughts) if thoughts else None, "".join(refusals)


def _add_usage(reply: Reply, usage: Json) -> int | None:
    """Returns how many tokens were generated, if the server says."""
    prompt, written = count(usage, "prompt_tokens"), count(usage, "completion_tokens")
    uncounted = 0
    # Gemini and xAI count thinking only in the total.
    if prompt and (total := count(usage, "total_tokens")):
        uncounted = 0 if written is None else max(0, total - prompt - written)
        written = max(written or 0, total - prompt)
    reply.prompt_tokens, reply.completion_tokens = prompt or 0, written or 0
    if uncounted or not _PLAIN_USAGE.issuperset(usage):
        thought = count(usage, "completion_tokens_details", "reasoning_tokens") or count(
            usage, "reasoning_tokens"
        )
        cached = count(usage, "prompt_tokens_details", "cached_tokens") or count(
            usage, "prompt_cache_hit_tokens"
        )
        stored = count(usage, "prompt_tokens_details", "cache_write_tokens")
        add_shares(reply, cached, stored or count(usage, "cache_creation_input_tokens"), thought or uncounted)
    return written


def for_the_wire(messages: list[Message], opaque: Mapping[int, Message] | None) -> list[Message]:
    """With `opaque`, each reply goes back with the fields that it came with. With None, it goes back bare."""
    sent = [message if len(message) == 2 else _sendable(message, opaque is None) for message in messages]
    if opaque:
        for index, fields in opaque.items():
            sent[index] = sent[index] | fields
    return sent


def _sendable(message: Message, bare: bool) -> Message:
    sent = {key: value for key, value in message.items() if key not in ("data", "is_error")}
    if sent.get("tool_calls"):
        calls = map(_bare_call, sent["tool_calls"]) if bare else sent["tool_calls"]
        sent["tool_calls"] = [_with_valid_arguments(call) for call in calls]
    return sent


def _bare_call(call: dict[str, Any]) -> dict[str, Any]:
    function = {
        key: part for key, part in (call.get("function") or {}).items() if key in ("name", "arguments")
    }
    return {key: call[key] for key in ("id", "type") if key in call} | {"function": function}


def _with_valid_arguments(call: dict[str, Any]) -> dict[str, Any]:
    """Servers refuse a history whose arguments are not a JSON object. The trajectory keeps the raw text."""
    function = call.get("function") or {}
    if is_json_object(function.get("arguments") or ""):
        return call
    return {**call, "function": {**function, "arguments": "{}"}}
