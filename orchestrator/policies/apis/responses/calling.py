"""Turns our messages into a Responses request, and its answer into a `Reply`.

Nothing is stored on the server: each request holds the whole history.
"""

import re
from collections.abc import AsyncIterable, Mapping

from orchestrator.errors import Refused, RetryLater
from orchestrator.policies import finish_reasons
from orchestrator.policies.apis import sse
from orchestrator.policies.apis.base import Api, Json, add_shares, check_silence, count
from orchestrator.policies.apis.content import cannot_send, is_json_object, parts_of, schema_of, tool_call
from orchestrator.policies.apis.responses.parts import to_input
from orchestrator.policies.base import ReplyWithOpaque, Tools
from orchestrator.types import Message, Reply, StopReason, text_of
from orchestrator.util import codec

_ENDINGS = ("response.completed", "response.incomplete", "response.failed", "response.cancelled")
_REQUESTS_FAULT = re.compile("invalid|policy|image|unsupported")


class ResponsesApi(Api):
    path = "/responses"
    answer_name = "a response"
    limit_keys = ("max_output_tokens",)
    nested_keys = ("reasoning", "text")

    def defaults(self, *, stream: bool) -> Json:
        return {"store": False} | ({"stream": True} if stream else {})

    def translate(self, settings: Json) -> Json:
        own = dict(settings)
        for key in ("max_tokens", "max_completion_tokens"):
            if limit := own.pop(key, None):
                own["max_output_tokens"] = limit
        if effort := own.pop("reasoning_effort", None):
            own = self.combine(own, {"reasoning": {"effort": effort}})
        if "reasoning" in own:  # only then, since some servers refuse it for a model that does not reason
            own.setdefault("include", ["reasoning.encrypted_content"])
        if shape := own.pop("response_format", None):
            flat = {"type": shape.get("type"), **(shape.get("json_schema") or {})}
            own = self.combine(own, {"text": {"format": flat}})
        if isinstance(choice := own.get("tool_choice"), dict) and "function" in choice:
            own["tool_choice"] = {"type": "function", "name": choice["function"]["name"]}
        return own

    def write_request(
        self, settings: Json, messages: list[Message], tools: Tools, opaque: Mapping[int, Message] | None
    ) -> Json:
        items: list[Json] = []
        for index, message in enumerate(messages):
            items += opaque[index]["output"] if opaque and index in opaque else _items(message)
        body = {**settings, "input": items}
        body.pop("stop", None)  # the API has no stop strings, see `apply_stop`
        if tools:
            # Unlike chat completions, this API would make a schema strict unasked.
            functions = (tool["function"] for tool in tools)
            body["tools"] = [
                {"type": "function", "strict": False, **f, "parameters": schema_of(f)} for f in functions
            ]
        return body

    async def read_stream(self, chunks: AsyncIterable[bytes]) -> Json:
        """The closing event holds the whole response, though some servers leave its output empty."""
        items, response = [], None
        async for data in sse.read(chunks):
            event: Json = {} if data == b"[DONE]" else codec.loads(data)
            if event.get("error") or (kind := event.get("type")) == "error":
                return {"error": event.get("error") or event}
            if kind == "response.output_item.done":
                items.append(event["item"])
            elif kind in _ENDINGS and (response is None or response["status"] == "completed"):
                response = event["response"]
                if kind != "response.completed" or not response.get("status"):
                    response["status"] = kind.removeprefix("response.")
        if response is None:
            raise RetryLater("the stream ended before the reply did", kind="connection")
        return {**response, "output": response.get("output") or items}

    def error_in(self, answer: Json) -> Json | None:
        found = super().error_in(answer)
        error = found and found.get("error")
        if isinstance(error, dict) and _REQUESTS_FAULT.search(code := str(error.get("code"))):
            return {"error": error | {"code": 400, "status": code}}
        return found

    def read_reply(self, answer: Json, settings: Json) -> Reply:
        finish = answer["status"]
        if finish == "incomplete":
            finish = (answer.get("incomplete_details") or {}).get("reason") or finish
        stop = finish_reasons.stop_reason(finish)
        if not isinstance(items := answer["output"], list):
            raise TypeError(f"its output is of type {type(items).__name__}")
        said = [item for item in items if item["type"] == "message"]
        if refusals := [
            part["refusal"] for item in said for part in _parts(item) if part.get("type") == "refusal"
        ]:
            raise Refused(f"the server refused to answer: {str(refusals[0])[:200]}", kind="content_filter")
        plain = all(item["type"] in ("message", "function_call") and not item.get("phase") for item in items)
        reply = Reply() if plain else ReplyWithOpaque(opaque={"output": _returnable(items)})
        final = [item for item in said if item.get("phase") == "final_answer"] or said
        thoughts = [_reasoning(item) for item in items if item["type"] == "reasoning"]
        thoughts += [_text(item) for item in said if item not in final]
        reply.text = "\n\n".join(filter(None, map(_text, final)))
        reply.reasoning = "\n\n".join(filter(None, thoughts)) or None
        reply.tool_calls = [
            tool_call(item.get("call_id"), item["name"], item["arguments"])
            for item in items
            if item["type"] == "function_call"
        ]
        written = _add_usage(reply, answer.get("usage"))
        limit = settings.get("max_output_tokens")
        # llama.cpp says "completed" even when it stopped at the limit.
        at_limit = isinstance(limit, int) and 0 < limit <= reply.completion_tokens
        cut_off = at_limit or any(item.get("status") == "incomplete" for item in items)
        reply.stop = StopReason.LENGTH if cut_off else stop
        check_silence(reply, finish, written)
        return reply

    def apply_stop(self, reply: Reply, strings: list[str]) -> None:
        if places := [reply.text.index(string) for string in strings if string and string in reply.text]:
            reply.text, reply.tool_calls, reply.stop = reply.text[: min(places)], [], None
            if isinstance(reply, ReplyWithOpaque):
                reply.opaque = {"output": [_said(reply.text)]}


def _items(message: Message) -> list[Json]:
    role, parts = message["role"], parts_of(message)
    only_text = all(part.get("type", "text") == "text" for part in parts)
    if role == "assistant":
        if not only_text:
            raise cannot_send("more than text in the assistant's name", "responses")
        calls = [_call(call) for call in message.get("tool_calls") or ()]
        text = text_of(message)
        return [_said(text), *calls] if text or not calls else calls
    content = text_of(message) if only_text and len(parts) < 2 else [to_input(part) for part in parts]
    if role == "tool":
        return [{"type": "function_call_output", "call_id": message.get("tool_call_id"), "output": content}]
    return [{"type": "message", "role": role, "content": content}]


def _said(text: str) -> Json:
    return {"type": "message", "role": "assistant", "content": text}


def _call(call: Json) -> Json:
    name, arguments = call["function"]["name"], call["function"]["arguments"]
    return _valid({"type": "function_call", "call_id": call["id"], "name": name, "arguments": arguments})


def _valid(item: Json) -> Json:
    """Servers refuse a history whose arguments are not a JSON object. The trajectory keeps the raw text."""
    if item["type"] != "function_call" or is_json_object(item["arguments"]):
        return item
    return item | {
        "arguments": codec.dumps(item["arguments"]).decode() if isinstance(item["arguments"], dict) else "{}"
    }


def _returnable(items: list[Json]) -> list[Json]:
    """A server that stores nothing refuses reasoning that is only an id, or that nothing follows."""
    kept = [i for i in items if i["type"] != "reasoning" or i.get("encrypted_content") or i.get("content")]
    while kept and kept[-1]["type"] == "reasoning":
        kept.pop()
    if len(kept) < len(items):  # by its id, an item would still demand the reasoning that came before it
        kept = [{k: v for k, v in i.items() if k != "id" or i["type"] == "reasoning"} for i in kept]
    return [_valid(item) for item in kept] or [_said("")]


def _parts(message: Json) -> list[Json]:
    content = message["content"]
    return [{"text": content}] if isinstance(content, str) else list(content)


def _text(message: Json) -> str:
    return "".join(part["text"] for part in _parts(message))


def _reasoning(item: Json) -> str:
    return "\n\n".join(part["text"] for part in item.get("content") or item.get("summary") or ())


def _add_usage(reply: Reply, usage: Json | None) -> int | None:
    """Returns how many tokens were generated, if the server says."""
    prompt, written = count(usage, "input_tokens"), count(usage, "output_tokens")
    if prompt and (total := count(usage, "total_tokens")):  # some count thinking only in the total
        written = max(written or 0, total - prompt)
    reply.prompt_tokens, reply.completion_tokens = prompt or 0, written or 0
    cached, stored = (
        count(usage, "input_tokens_details", k) for k in ("cached_tokens", "cache_write_tokens")
    )
    add_shares(reply, cached, stored, count(usage, "output_tokens_details", "reasoning_tokens"))
    return written
