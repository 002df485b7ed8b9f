"""Reads JSON Lines and JSON with one row in memory at a time. Each row comes with the line it starts on."""

import json
import re
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

import msgspec

from orchestrator.tasks.columns import content_columns, fold
from orchestrator.tasks.config import TasksConfig
from orchestrator.tasks.text import read_chunks, read_lines
from orchestrator.tasks.values import MAX_DEPTH, MAX_ROW_CHARS, TOO_DEEP, TOO_LARGE, BadInput, plain

_decode = msgspec.json.Decoder().decode
_find_end = json.JSONDecoder().raw_decode
_NOT_SPACE = re.compile(r"[^ \t\n]")
_LONGEST_TOKEN = 16
"""A failure this near the end of the buffer may only be a number, a literal or an escape cut in two."""


def parse(text: str, line: int | None = None) -> Any:
    """One JSON value, within the limits of a row."""
    try:
        value = _decode(text)
        if text.count("{") + text.count("[") <= MAX_DEPTH:
            return value
    except (msgspec.DecodeError, ValueError, RecursionError):
        pass
    # The standard library takes Python's NaN and lone surrogates, and says better what is wrong.
    try:
        return plain(json.loads(text.lstrip("\ufeff")))  # joined files have marks in the middle
    except (ValueError, RecursionError) as error:
        raise _invalid(error, line) from None
    except BadInput as error:
        raise BadInput(str(error), line) from None


def read_json(path: Path, config: TasksConfig, *, one_a_line: bool) -> Iterator[tuple[int, Any]]:
    """Rows a line each, one after another, in a list, or (unless `one_a_line`) in an object's list."""
    with closing(read_chunks(path, config.encoding)) as chunks:
        scanner = _Scanner(chunks)
        first, key = scanner.peek(), None
        by_line = first != "[" and not scanner.opens_block()
        if first == "{" and not one_a_line:
            start = scanner.line
            key = _key_of_rows(scanner, config)
            by_line = key is None and scanner.last_line == start
    with closing(read_chunks(path, config.encoding)) as chunks:
        if by_line:
            for line, text in enumerate(read_lines(chunks), 1):
                if text and not text.isspace():
                    yield line, parse(text, line)
        else:
            for line, text in _row_texts(_Scanner(chunks), key):
                yield line, parse(text, line)


def _invalid(error: Exception, line: int | None) -> BadInput:
    if isinstance(error, RecursionError):
        return BadInput(TOO_DEEP, line)
    if not isinstance(error, json.JSONDecodeError):
        return BadInput("a number has too many digits. Put it in quotes.", line)
    rest = error.doc[error.pos : error.pos + 30].partition("\n")[0]
    return BadInput(
        f"not valid JSON: {error.msg.removesuffix(' at')} at {repr(rest) if rest else 'the end'}. "
        "Check for a row that was cut short, single quotes, a stray comma, a comment or a code fence.",
        line,
    )


class _Scanner:
    """Walks the brackets and commas around rows, and leaves each value to the standard library."""

    def __init__(self, chunks: Iterator[str]) -> None:
        self._chunks = chunks
        self._text = ""
        self._at = 0
        self.line = 1
        self.last_line = 1
        """Where the last bracket or value ended."""

    def peek(self) -> str:
        """Move to the next character that is not a space and return it, or "" at the end."""
        while not (found := _NOT_SPACE.search(self._text, self._at)):
            self._move(len(self._text))
            if not self._read_more():
                return ""
        self._move(found.start())
        return found[0]

    def opens_block(self) -> bool:
        """Whether an object starts here and goes on below, as when rows are indented."""
        return bool(re.match(r"\{[ \t]*\n", self._text[self._at : self._at + 80]))

    def take(self, *expected: str) -> str:
        if (found := self.peek()) not in expected:
            raise self._unexpected(" or ".join(map(repr, expected)))
        self._move(self._at + 1)
        self.last_line = self.line
        return found

    def value(self) -> str:
        """The text of the next value."""
        self.peek()
        while True:
            try:
                end = _find_end(self._text, self._at)[1]
            except json.JSONDecodeError as error:
                cut = error.msg.startswith("Unterminated") or error.pos + _LONGEST_TOKEN > len(self._text)
                line = self.line + self._text.count("\n", self._at, error.pos)
                if not (cut and self._read_more()):
                    raise _invalid(error, line) from None
            except (ValueError, RecursionError) as error:
                raise _invalid(error, self.line) from None
            else:
                text = self._text[self._at : end]
                if end + _LONGEST_TOKEN <= len(self._text) or not self._read_more():
                    self._move(self._at + len(text))
                    self.last_line = self.line
                    return text

    def items(self) -> Iterator[tuple[int, str]]:
        """The line and the text of each item of a list."""
        self.take("[")
        while self.peek() != "]":
            yield self.line, self.value()
            if self.take(",", "]") == "]":
                return
        self.take("]")

    def members(self) -> Iterator[str]:
        """The keys of an object. The caller reads each key's value before it asks for the next."""
        self.take("{")
        while self.peek() != "}":
            if self.peek() != '"':
                raise self._unexpected("a key in double quotes")
            key = json.loads(self.value())
            self.take(":")
            yield key
            if self.take(",", "}") == "}":
                return
        self.take("}")

    def _unexpected(self, expected: str) -> BadInput:
        rest = self._text[self._at : self._at + 30].partition("\n")[0]
        found = f"{rest!r}. Correct it." if rest else "the end. The file was cut short: copy it again."
        return BadInput(f"not valid JSON: expected {expected} and found {found}", self.line)

    def _move(self, to: int) -> None:
        self.line += self._text.count("\n", self._at, to)
        self._at = to

    def _read_more(self) -> bool:
        pieces = [self._text[self._at :]]
        size = held = len(pieces[0])
        if held > MAX_ROW_CHARS:
            raise BadInput(f"{TOO_LARGE}. Keep large data in files of its own.", self.line)
        # Doubling keeps the repeated attempts at a long value linear in its length.
        for chunk in self._chunks:
            pieces.append(chunk)
            size += len(chunk)
            if size > min(2 * held, MAX_ROW_CHARS):
                break
        self._text, self._at = "".join(pieces), 0
        return size > held


def _key_of_rows(scanner: _Scanner, config: TasksConfig) -> str | None:
    """Skim the first object. The key of its list of rows, or None if it is a row itself."""
    content, start = content_columns(config), scanner.line
    is_row = False
    lists: list[tuple[str, bool]] = []
    empty = None
    for key in scanner.members():
        is_row = is_row or fold(key) in content
        if scanner.peek() != "[":
            scanner.value()
            continue
        items = scanner.items()
        line, first = next(items, (0, ""))
        if first.startswith("{") and fold(key) not in content:
            lists.append((key, any(fold(name) in content for name in parse(first, line))))
        elif not first:
            empty = key
        for _ in items:
            pass
    if scanner.peek() or (is_row and not any(has_content for _, has_content in lists)):
        return None
    if len(lists) > 1 or is_row:
        raise BadInput(
            f"it is not clear whether the rows are in {' or in '.join(repr(key) for key, _ in lists[:5])}, "
            "or whether this object is one row. Save the rows alone, as a JSON list.",
            start,
        )
    return lists[0][0] if lists else empty


def _row_texts(scanner: _Scanner, key: str | None) -> Iterator[tuple[int, str]]:
    if key is not None:
        for found in scanner.members():
            if scanner.peek() != "[":
                scanner.value()
            else:
                yield from (item for item in scanner.items() if found == key)
    elif scanner.peek() == "[":
        yield from scanner.items()
        if scanner.peek():
            raise BadInput(
                'there is more after the list of rows. Write one list, or one {"column": ...} object a line.',
                scanner.line,
            )
    else:
        while scanner.peek():
            yield scanner.line, scanner.value()
