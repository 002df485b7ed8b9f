"""Checks the values that a task is made from: each is returned as `Task` holds it, or refused with a fix."""

import hashlib
import re
from typing import Any

import msgspec

from orchestrator.tasks.json_rows import parse
from orchestrator.tasks.values import BadInput, Row, shown
from orchestrator.types import Message

MAX_ID_CHARS = 256

_ROLES = ("system", "developer", "user", "assistant", "tool")
_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029]")
_canonical = msgspec.json.Encoder(order="sorted").encode


def is_blank(value: Any) -> bool:
    return value is None or (type(value) is str and (not value or value.isspace()))


def is_plain_text(value: Any) -> bool:
    """Text that is not blank, and cannot be a list of messages."""
    return type(value) is str and value != "" and value[0] != "[" and not value.isspace()


def content_id(row: Row) -> str:
    """Resuming depends on this: changing it orphans the rollouts of every existing run."""
    return hashlib.blake2b(_canonical(row), digest_size=6).hexdigest()


def draw(salt: str, number: int) -> int:
    """A random number that is the same in every version of Python, since resuming depends on it."""
    return int.from_bytes(hashlib.blake2b(f"{salt}:{number}".encode(), digest_size=8).digest())


def as_id(value: Any) -> str:
    kind = type(value)
    if kind is str:
        text: str = value.strip()
    elif kind is int:
        text = str(value)
    elif kind is float and abs(value) < 2**53:  # beyond that, digits were lost when the file was written
        text = str(int(value) if value.is_integer() else value)
    else:
        raise _not_an_id(value, "is not text or an exact number")
    if len(text) > MAX_ID_CHARS:
        raise _not_an_id(value, f"is longer than {MAX_ID_CHARS} characters")
    if not text.isprintable() and _CONTROL.search(text):
        raise _not_an_id(value, "has a line break or another control character")
    return text


def as_messages(value: Any, column: str) -> list[Message]:
    value = from_cell(value, column)
    if not isinstance(value, list):
        raise BadInput(
            f'{column!r} is {shown(value)}. Write a list such as [{{"role": "user", "content": "Hi"}}].'
        )
    messages = []
    for number, message in enumerate(value, 1):
        if fault := _fault_of(message):
            raise BadInput(f"message {number} of {column!r}, {shown(message)}, needs {fault}.")
        # Parquet gives every message the keys of all the others, as nulls that servers refuse.
        messages.append({key: item for key, item in message.items() if item is not None or key == "content"})
    return messages


def as_prompt(value: Any, column: str) -> str | list[Message]:
    if type(value) is str:
        if value[0] == "[" and re.match(r'\[\s*\{\s*"(role|content)"\s*:', value):
            return as_messages(value, column)
        return value
    if type(value) in (int, float):
        return str(value)
    if isinstance(value, list):
        return as_messages(value, column)
    raise BadInput(
        f"{column!r} is {shown(value)}, not text or a list of messages. "
        "Set tasks.prompt to another column, or build the prompt with tasks.template."
    )


def as_follow_ups(value: Any, column: str) -> list[str]:
    if is_blank(value):
        return []
    value = from_cell(value, column)
    if isinstance(value, list) and all(isinstance(item, str) and item.strip() for item in value):
        return value
    raise BadInput(f'{column!r} is {shown(value)}. Write a list of texts, such as ["Are you sure?"].')


def as_reset(value: Any, column: str) -> dict[str, Any] | None:
    value = None if is_blank(value) else from_cell(value, column)
    if value is None or isinstance(value, dict):
        return value
    raise BadInput(
        f'{column!r} is {shown(value)}. Write an object such as {{"seed": 1}}, '
        "or set tasks.reset to null if the column is not reset data."
    )


def from_cell(value: Any, column: str) -> Any:
    """A list or an object, which a CSV cell holds as JSON."""
    if not (isinstance(value, str) and value.lstrip().startswith(("[", "{"))):
        return value
    try:
        return parse(value)
    except BadInput as error:
        raise BadInput(f"in {column!r}, {error}") from None


def _fault_of(message: Any) -> str | None:
    if not isinstance(message, dict) or "role" not in message:
        return 'to be an object with "role" and "content"'
    if message["role"] not in _ROLES:
        return f"one of the roles {', '.join(_ROLES)}"
    content = message.get("content")
    if isinstance(content, str) or (content is None and message.get("tool_calls")):
        return None
    if isinstance(content, list) and all(isinstance(part, dict) and "type" in part for part in content):
        return None
    return 'a "content" that is text, or a list of parts that each have a "type"'


def _not_an_id(value: Any, reason: str) -> BadInput:
    return BadInput(
        f"the id {shown(value)} {reason}. Set tasks.id to another column, or to null to have ids generated."
    )
