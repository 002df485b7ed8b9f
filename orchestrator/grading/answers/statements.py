"""Finds the places where a reply states its answer, last first.

One backward scan finds a bounded number of markers, so no reply can make its readers slow.
"""

import re
from collections.abc import Iterator
from enum import Enum, auto
from itertools import islice

import regex
from msgspec import Struct

WINDOW = 500
"""How many characters are read at one place."""
CORRECTION = re.compile(
    r"\b(?:(?:actually|no|sorry|wait),? it(?:['’]s| is| should be)|it(?:['’]s| is) actually|I meant?\b"
    r"|correction:)",
    re.IGNORECASE,
)
"""Announces a change of mind without saying "answer" again."""
_MAX_MARKERS = 100


class Form(Enum):
    BOX = auto()
    TAG = auto()
    HASHES = auto()
    LABEL = auto()
    """As in "Answer:", which may also be the heading of all the working."""
    SENTENCE = auto()
    """As in "the answer is"."""


class Statement(Struct):
    form: Form
    body: str
    """What a box or tag holds, or the text after the marker. Empty if that cannot be an answer.

    Only a tag's body can be longer than `WINDOW`.
    """
    start: int


_MARKER = regex.compile(r"(?r)\\boxed|\\fbox|(?<!#)####(?!#)|[Aa]nswer|ANSWER")
_BRACE = re.compile(r"\\.|[{}]")
_CLOSING_TAG = re.compile(r"</?(?:final_)?answer>", re.IGNORECASE)
_BARE_BOX = re.compile(r" +([^\s$]+)")
_JOINED_BOX = re.compile(
    r"\\boxed\{((?:[^{}]|\{[^{}]*\})*)\}(?:[\s$*]|\\[()\[\]]|\\q?quad|\\text\{|\})*+"
    r"(?:,? ?(?:or|and)(?: maybe| perhaps)?|,)(?:[\s$*}]|\\[()\[\]]|\\q?quad)*+\Z"
)
_LINK = re.compile(
    r"""(?:\ to\ [^.:\n]{1,60}?|\ \([^)\n]{1,30}\)|\ here|\ choice|\ option)?[*_"'}\ ]{0,5}
    (?: (?P<verb>(?:is|(?:would|should|must|will)\ be)\b[*_}\ ]{0,5}[:：]?|=)
      | [:：] | (?P<heading>\r?\n) )""",
    re.IGNORECASE | re.VERBOSE,
)
_HEADING = re.compile(r"(?:\A|\n)[#* ]*(?:final )?\Z", re.IGNORECASE)
_QUALIFIER = re.compile(
    r"\b(?:(?:if|whether|unless|suppose|assume|assuming)(?: that)? (?:the|my|our)|wrong|incorrect"
    r"|(?P<alternative>or(?: maybe| perhaps| else)? the))(?: final| correct)? \Z",
    re.IGNORECASE,
)
_QUALIFYING_WORDS = ("if ", "whether", "unless", "suppose", "assum", "wrong", "incorrect", "or ")


def statements(text: str) -> Iterator[Statement]:
    # Keeping the GIL matters: with another thread busy, getting it back takes milliseconds.
    for marker in islice(_MARKER.finditer(text, concurrent=False), _MAX_MARKERS):
        start, end = marker.span()
        after = text[end : end + WINDOW]
        if text[start] == "\\":
            found = _box(text[max(start - WINDOW, 0) : start], after, start)
        elif text[start] == "#":
            found = _hashes(after, start)
        elif after.startswith(">"):
            found = _tag(text, end + 1) if text.endswith(("<", "<final_"), 0, start) else None
        else:
            found = _phrase(text[max(start - 40, 0) : start], after, start)
        if found:
            yield found


def _box(before: str, after: str, start: int) -> Statement | None:
    body = _braced(after.lstrip())
    if body is None:
        bare = None if after.lstrip().startswith("{") else _BARE_BOX.match(after)
        return Statement(Form.BOX, bare[1] if bare else "", start)
    if not body.strip():  # an echo of "put your answer in \boxed{}"
        return None
    if (joined := _JOINED_BOX.search(before)) and joined[1] != body:
        body = f"{joined[1]} or {body}"
    return Statement(Form.BOX, body, start)


def _braced(text: str) -> str | None:
    if not text.startswith("{"):
        return None
    depth = 0
    for brace in _BRACE.finditer(text):
        depth += (brace[0] == "{") - (brace[0] == "}")
        if depth == 0:
            body = text[1 : brace.start()]
            doubled = re.fullmatch(r"\{([^{}]*)\}", body)  # from a prompt template's escaped braces
            return doubled[1] if doubled else body
    return None


def _hashes(after: str, start: int) -> Statement | None:
    line, _, rest = after.lstrip().partition("\n")
    # With words after it and more lines below, it is a Markdown heading: "#### 2. Add the eggs".
    if rest.strip() and re.search(r"[^\W\d]{2}", line):
        return None
    return Statement(Form.HASHES, line, start)


def _tag(text: str, start: int) -> Statement | None:
    closing = _CLOSING_TAG.search(text, start)
    body = text[start : closing.start() if closing else None]  # a stop sequence often removes the tag
    return Statement(Form.TAG, body.strip(), start) if body.strip() else None


def _phrase(before: str, after: str, start: int) -> Statement | None:
    link = _LINK.match(after)
    if not link or (link["heading"] and not _HEADING.search(before)):
        return None
    before = before.lower()
    for word in _QUALIFYING_WORDS:  # much cheaper than the pattern, which seldom matches
        if word in before:
            if qualifier := _QUALIFIER.search(before):
                # "A, or the answer is B" is a hedge, which reads like an empty box.
                return Statement(Form.BOX, "", start) if qualifier["alternative"] else None
            break
    if link["verb"]:
        return Statement(Form.SENTENCE, after[link.end() :], start)
    return Statement(Form.LABEL, after[link.start("heading") if link["heading"] else link.end() :], start)
