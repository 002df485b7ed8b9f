"""Reads an agent's requests. Of a chat completion's messages, only those that are new are parsed."""

import contextlib
import re

import msgspec

from orchestrator.policies.apis.base import BadRequest, ClientRequest
from orchestrator.policies.apis.chat.serving import ChatRequest
from orchestrator.types import Message
from orchestrator.util import codec

_MESSAGES = re.compile(rb'"messages"\s*:\s*\[')


class _Body(msgspec.Struct):
    messages: msgspec.Raw


_decode = msgspec.json.Decoder(_Body).decode


class RequestReader:
    """Gives the same request as `api(body, call_id)` does, and raises the same errors.

    The other APIs are parsed whole, since they join neighbouring items into one message.
    """

    def __init__(self) -> None:
        self._messages: list[Message] = []
        """Those of the latest chat completion."""
        self._text = memoryview(b"")
        """Their JSON as the client wrote it, without the list's brackets."""

    def read(self, api: type[ClientRequest], body: bytes, call_id: str) -> ClientRequest:
        if api is not ChatRequest:
            return api(body, call_id)
        with contextlib.suppress(BadRequest):  # its words would give places in the shortened body
            if request := self._read_continued(body, call_id):
                return request
        request = api(body, call_id)
        self._messages, self._text = request.messages, memoryview(_messages_text(body))
        return request

    def _read_continued(self, body: bytes, call_id: str) -> ClientRequest | None:
        """None unless the messages start with the very bytes of the latest ones."""
        found = _MESSAGES.search(body) if self._text else None
        if found is None or not body.startswith(self._text, start := found.end()):
            return None
        # No client can guess this message. Where it turns up shows that we cut the right list.
        placeholder = {"role": "user", "content": call_id}
        written, end = codec.dumps(placeholder), start + len(self._text)
        request = ChatRequest(shortened := body[:start] + written + body[end:], call_id)
        if request.messages[0] != placeholder or not (text := _messages_text(shortened)):
            return None
        request.messages = self._messages = self._messages + request.messages[1:]
        self._text = memoryview(body)[start : end + len(text) - len(written)]
        return request


def _messages_text(body: bytes) -> bytes:
    """Empty if the body is not strictly JSON."""
    try:
        return bytes(_decode(body).messages)[1:-1].rstrip()
    except (ValueError, RecursionError):
        return b""
