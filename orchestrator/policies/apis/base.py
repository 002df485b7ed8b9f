"""What each API implements: `Api` to call a server, and `ClientRequest` to answer a client."""

from collections.abc import AsyncIterable, Mapping
from typing import Any, ClassVar

import msgspec

from orchestrator.errors import RetryLater
from orchestrator.policies import finish_reasons
from orchestrator.policies.apis import shapes
from orchestrator.policies.base import Options, Tools
from orchestrator.types import Message, Reply
from orchestrator.util import codec

Json = dict[str, Any]

_FLAT_ERRORS = ("message", "msg", "detail", "base_resp")


class Api:
    """How to call a server. It keeps no state."""

    path: ClassVar[str]
    """What follows `/v1`."""
    answer_name: ClassVar[str]
    """For errors, as in "did not answer with a chat completion"."""
    limit_keys: ClassVar[tuple[str, ...]]
    """The fields that limit a reply's tokens. The first is the one to set."""
    stop_key: ClassVar[str] = "stop"
    nested_keys: ClassVar[tuple[str, ...]] = ()
    """Fields that each hold several settings."""

    def route(self, base_path: str) -> str:
        return base_path.rstrip("/").removesuffix(self.path) + self.path

    def headers(self, key: str | None) -> dict[str, str]:
        return {"Authorization": f"Bearer {key}"} if key else {}

    def defaults(self, *, stream: bool) -> Json:
        """Fields of every request, unless the job sets them."""
        return {"stream": True, "stream_options": {"include_usage": True}} if stream else {}

    def translate(self, settings: Json) -> Json:
        """Settings that have the names of chat completions, under this API's names. Others pass unchanged."""
        return settings

    def combine(self, settings: Json, more: Json) -> Json:
        """Both. Where they set the same thing, `more` counts."""
        both = [
            key for key in self.nested_keys if all(isinstance(s.get(key), dict) for s in (settings, more))
        ]
        return settings | more | {key: settings[key] | more[key] for key in both}

    def write_request(
        self, settings: Json, messages: list[Message], tools: Tools, opaque: Mapping[int, Message] | None
    ) -> Json:
        """With `opaque`, each reply goes back as it came. Raises `Refused` for what the API cannot carry."""
        raise NotImplementedError

    async def read_stream(self, chunks: AsyncIterable[bytes]) -> Json:
        """The answer that the server would have sent whole, or the error that it sent in its place."""
        raise NotImplementedError

    def error_in(self, answer: Json) -> Json | None:
        """The error body that came with status 200."""
        return openai_error_in(answer)

    def read_reply(self, answer: Json, settings: Json) -> Reply:
        """Raises a `Fault` if it is not known to be the model's, or a built-in error for a wrong shape."""
        raise NotImplementedError

    def apply_stop(self, reply: Reply, strings: list[str]) -> None:
        """For an API that has no stop strings: end the reply at the first of them."""


class BadRequest(Exception):
    """A client's request that cannot be served. The message is for the client, with status 400."""


class ClientRequest:
    """One request of a client, in our terms, and the answers to it in the client's API.

    The constructor raises `BadRequest`. The client's model and sampling are not read, since the job sets
    them. An answer is either `body`, or any number of `keep_alive` and then `events` or `error_event`.
    A reply's tool calls must have an id, a name and arguments as text.
    """

    path: ClassVar[str]
    """What follows `/v1`."""

    def __init__(self, data: bytes, call_id: str) -> None:
        """`call_id` is unique to this call. It is made into the ids of the reply and its parts."""
        self.call_id = call_id
        self.messages: list[Message] = []
        """Without reasoning or cache hints, and with content as a string unless it has more than text."""
        self.tools: list[Json] = []
        self.options = Options()
        try:
            if not isinstance(body := codec.loads(data), dict):
                raise TypeError("it is not a JSON object")
            self.model: str = field(body, "model", str) or ""
            self.stream: bool = field(body, "stream", bool) or False
            self._read(body)
            self._check_shapes()
        except RecursionError:
            raise BadRequest("the request is nested too deeply") from None
        except KeyError as missing:
            raise BadRequest(f"the request lacks the field {missing}") from None
        except (ValueError, LookupError, TypeError, AttributeError) as odd:
            raise BadRequest(f"the request is malformed: {odd}") from None
        if not self.messages:
            raise BadRequest("the request has no messages")
        if self.options.max_tokens is not None and self.options.max_tokens < 1:
            raise BadRequest("the limit on output tokens must be at least 1")

    def _read(self, body: Json) -> None:
        raise NotImplementedError

    def _check_shapes(self) -> None:
        """So that a client's mistake is told to the client, and does not pass for a fault of the policy."""
        check_settings(msgspec.structs.asdict(self.options))
        for message in self.messages:
            if not isinstance(message["content"], str):
                field(message, "content", shapes.CONTENT)
        for tool in self.tools:
            field(tool, "function", shapes.FUNCTION)

    def body(self, reply: Reply) -> Json:
        raise NotImplementedError

    def events(self, reply: Reply) -> bytes:
        """The whole reply as server-sent events, with the closing one."""
        raise NotImplementedError

    def keep_alive(self) -> bytes:
        """An event that says nothing, and makes this API's clients go on waiting."""
        raise NotImplementedError

    def error_event(self, error: Json) -> bytes:
        """Ends a stream with what `error` or `overflow` returned."""
        raise NotImplementedError

    @classmethod
    def error(cls, status: int, message: str) -> Json:
        """The body to send with this HTTP status."""
        kind = "server_error" if status >= 500 else "invalid_request_error"
        code = {401: "invalid_api_key", 429: "rate_limit_exceeded"}.get(status)
        return {"error": {"message": message, "type": kind, "param": None, "code": code}}

    @classmethod
    def overflow(cls, detail: str) -> Json:
        """The body to send with status 400, in the words by which clients know that the context is full."""
        said = f"This model's maximum context length is exceeded: the context window is full. {detail}"
        return {"error": cls.error(400, said)["error"] | {"code": "context_length_exceeded"}}


def field(holder: Json, key: str, shape: Any) -> Any:
    """A field of a client's request, or None. Raises a `ValueError` that names it if it has another shape."""
    if (value := holder.get(key)) is None or type(value) is shape:
        return value
    try:
        return msgspec.convert(value, shape)
    except msgspec.ValidationError as error:
        raise ValueError(f"{key}: {error}") from None


def check_settings(settings: Json) -> None:
    """Raises a `ValueError` that names a setting which `Api.translate` could not read."""
    for key, shape in shapes.SETTINGS.items():
        field(settings, key, shape)


def count(usage: Any, key: str, inner_key: str | None = None) -> int | None:
    """A token count, if there is a believable one."""
    found: Any = usage.get(key) if type(usage) is dict else None
    if inner_key:
        return None if found is None else count(found, inner_key)
    if type(found) is int:
        return found if 0 <= found < 2**40 else None
    return int(found) if type(found) is float and 0 <= found < 2**40 else None


def add_shares(reply: Reply, cached: int | None, cache_written: int | None, reasoning: int | None) -> None:
    """None may exceed the count that it is a share of, or a cost could be negative."""
    if cached or cache_written or reasoning:
        reply.cached_tokens = min(cached or 0, reply.prompt_tokens)
        reply.cache_write_tokens = min(cache_written or 0, reply.prompt_tokens - reply.cached_tokens)
        reply.reasoning_tokens = min(reasoning or 0, reply.completion_tokens)


def openai_error_in(completion: Json) -> Json | None:
    """The error body that came with status 200, in place of a completion or of a stream's event."""
    if completion.get("error") or completion.get("object") == "error":
        return completion
    if choices := completion.get("choices"):
        return {"error": error} if (error := choices[0].get("error")) else None
    return completion if any(completion.get(key) for key in _FLAT_ERRORS) else None


def check_silence(reply: Reply, finish: str | None, tokens: int | None) -> None:
    """A model may say nothing, but so does a server on which no model ran."""
    if reply.tool_calls or (reply.text and not reply.text.isspace()):
        return
    if not finish:
        problem = "no finish reason"
    elif finish.lower() in finish_reasons.CALLED_TOOLS:
        problem = f"no tool call (finish_reason {finish})"
    elif tokens or reply.reasoning or (tokens is None and (reply.stop or reply.text)):
        return
    else:
        problem = "no token counted as generated"
    raise RetryLater(f"the server's reply has no text, and {problem}", kind="bad_reply")
