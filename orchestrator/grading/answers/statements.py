"""Finds the places where a reply states an answer, last first.

A bounded number of markers is examined, and a bounded stretch at each, so no reply can make its readers slow.
"""

import re
from collections.abc import Iterator
from enum import Enum, auto

import regex
from msgspec import Struct

from orchestrator.grading.answers.words import ANSWER, IS, NOT
from orchestrator.util import lazy

WINDOW = 500
"""How many characters are read at one place."""
_LONGEST_BOX = 4000
_MAX_MARKERS = 100


class Form(Enum):
    BOX = auto()
    TAG = auto()
    HASHES = auto()
    LABEL = auto()
    """As in "Answer:", which may also be the heading of all the working."""
    SENTENCE = auto()
    """As in "the answer is"."""


ENCLOSED = (Form.BOX, Form.TAG)


class Statement(Struct):
    form: Form
    body: str
    """What a box or tag holds, or the text after the marker. Empty if that cannot be an answer."""
    start: int = 0
    end: int = 0
    """Where a box or tag ends, or where the body of any other form begins."""


_MARKERS = ("\\boxed", "\\fbox", "####", "<|begin_of_box|>", *ANSWER)
_ASCII_MARKERS = tuple(filter(str.isascii, _MARKERS))
_BRACE = lazy.pattern(r"\\.|[{}]")
_OPENING_TAG = lazy.pattern(r"(?i)(?:<(?:final[_ -]?)?answer>|\[answer\])(?! tag)|<\|begin_of_box\|>")
_CLOSING_TAG = lazy.pattern(r"</?(?:final[_ -]?)?answer>|\[/answer\]|<\|end_of_box\|>", re.IGNORECASE)
_DOUBLED = lazy.pattern(r"\{([^{}]*)\}")
_BARE_BOX = lazy.pattern(r" +([^\s$]+)")
_LINK = lazy.pattern(
    r"""(?:\ to\ [^.:\n]{1,60}?|\ \([^)\n]{1,30}\)|\ here|\ choice|\ option)?[*_"'}\ ]{0,5}
    (?: (?P<verb>(?:is|(?:would|should|must|will|has\ to|(?:seems|appears)\ to)\ be)\b[*_}\ ]{0,5}[:：]?
                | =>? | →)
      | [:：] | [-–—]\ (?!\d) | (?P<heading>\r?\n) )""",
    re.IGNORECASE | re.VERBOSE,
)
# Other languages inflect the word, put adjectives after it, and may do without a verb.
_FOREIGN_LINK = lazy.pattern(
    rf"""(?:案|え|[a-zа-яı]{{0,3}}(?:\ (?!{NOT})[^\s\d:.,A-Z]{{2,12}}){{0,2}}?)[*_"'}}】\ ]{{0,5}}
    (?: (?P<verb>{IS}[*_}}\ ]{{0,5}}[:：]? | [—–]\ | (?<![ ])(?=[ ]?[(（*$]*[A-Z](?![A-Za-z]))(?<=[选選案])
                | (?=[(*]*(?:[A-Z]|-?\d+)[)*]*(?:'\w+|\ है)?[.。।]?\s*\Z))
      | [:：] | (?P<heading>\r?\n) )""",
    re.VERBOSE,
)
_HEADING = lazy.pattern(r"(?:\A|\n)[#* ]*(?:final )?\Z", re.IGNORECASE)
_QUALIFIER = regex.compile(  # matched backwards from the marker
    r"(?r)\b(?:(?:if|whether|unless|suppose|assume|assuming)(?: that)? (?:the|my|our)|wrong|incorrect"
    r"|(?<!\bi )(?:might|may) (?:say|think|guess|expect)(?: that)? the"
    r"|previous|earlier|falsche|mauvaise|неверный"
    r"|(?P<alternative>or(?: maybe| perhaps| else)? the|oder die|ou la))(?: final| correct)? "
    r"|如果|假设|错误的?"
)
_OPEN_COMMAND = lazy.pattern(r"\\[a-z]+ ?\{(?:[^{}]|\{[^{}]*\})*+\Z")
_NEGATED = lazy.pattern(r"n(?:ot|['’]t|icht)(?: be)?(?:[ $*]|\\[(\[])*\Z")


def statements(text: str) -> Iterator[Statement]:
    # Searching for each word is many times faster than one pattern for them all.
    lower = text.replace("İ", "i").lower()  # the one letter whose lower case is longer
    places = {}
    for marker in _ASCII_MARKERS if text.isascii() else _MARKERS:
        if marker in lower:
            places[marker] = lower.rfind(marker)
    for _ in range(_MAX_MARKERS):
        if not places or (start := places[marker := max(places, key=places.__getitem__)]) < 0:
            return
        end = start + len(marker)
        if marker[0] == "\\":
            found = _box(text, start, end)
        elif marker[0] == "#":
            found = _hashes(text, start, end)
        elif text.startswith((">", "]"), end) or marker[0] == "<":
            found = _tag(text, start, end)
        else:
            found = _phrase(text, start, end, _LINK if marker == "answer" else _FOREIGN_LINK)
        if found:
            yield found
        places[marker] = lower.rfind(marker, 0, start)


def _box(text: str, start: int, end: int) -> Statement | None:
    if _NEGATED.search(text, max(start - 16, 0), start):
        return None
    after = text[end : end + _LONGEST_BOX]
    if not after.lstrip().startswith("{"):
        bare = _BARE_BOX.match(after)
        return Statement(Form.BOX, bare[1] if bare else "", start, end + (bare.end() if bare else 0))
    depth = 0
    for brace in _BRACE.finditer(after):
        depth += (brace[0] == "{") - (brace[0] == "}")
        if depth == 0:
            body = after[: brace.start()].lstrip()[1:]
            if doubled := _DOUBLED.fullmatch(body):  # from a prompt template's escaped braces
                body = doubled[1]
            return _enclosed(Form.BOX, body, start, end + brace.end())
    return Statement(Form.BOX, "", start, len(text))


def _tag(text: str, start: int, end: int) -> Statement | None:
    opening = _OPENING_TAG.search(text, max(start - 7, 0), end + 5)
    if not opening or opening.end() < end:
        return None
    closing = _CLOSING_TAG.search(text, opening.end())
    stop, end = closing.span() if closing else (len(text), len(text))  # a stop sequence often removes it
    return _enclosed(Form.TAG, text[opening.end() : stop], opening.start(), end)


def _enclosed(form: Form, body: str, start: int, end: int) -> Statement | None:
    """An empty one is an echo of the instruction to use it."""
    return Statement(form, body.strip(), start, end) if body.strip(". \n…") else None


def _hashes(text: str, start: int, end: int) -> Statement | None:
    line, _, rest = text[end : end + WINDOW].lstrip().partition("\n")
    # With words after it and more lines below, it is a Markdown heading: "#### 2. Add the eggs".
    if text.endswith("#", 0, start) or (rest.strip() and re.search(r"[^\W\d]{2}", line)):
        return None
    return Statement(Form.HASHES, line, start, end)


def _phrase(text: str, start: int, end: int, linking: re.Pattern[str]) -> Statement | None:
    link = linking.match(text, end, end + 100)
    before = text[max(start - 40, 0) : start].lower()
    if not link or (link["heading"] and not _HEADING.search(before)):
        return None
    if qualifier := _QUALIFIER.match(before, concurrent=False):
        # "A, or the answer is B" is a hedge, which reads like a broken box.
        return Statement(Form.BOX, "", start, len(text)) if qualifier["alternative"] else None
    end = link.start("heading") if link["heading"] else link.end()
    brace = text.find("}", link.start("verb"), end) if link["verb"] else -1
    if brace >= 0 and not _OPEN_COMMAND.search(text, max(start - WINDOW, 0), start):
        end = brace  # it closes no \text{, so it is part of the answer
    body = text[end : end + WINDOW].partition("</")[0] or text[end : end + WINDOW]
    return Statement(Form.SENTENCE if link["verb"] else Form.LABEL, body, start, end)
