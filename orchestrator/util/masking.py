"""Finds secrets in text, however they were escaped, and also where a cut left only a part of one.

Text and secrets are compared with their escapes undone, so no list of spellings is kept. That is slow, and is
done only after a search for a few bytes has shown that a secret may be there.
"""

import bisect
import html
import re
from collections.abc import Iterator

from orchestrator.util import codec

MASK = "[secret]"

_ESCAPE = re.compile(
    r"""\\++ (?: u00([2-7][0-9A-Fa-f]) | ([^\w%&]) | u0{0,2}[2-7]?(?!\w) )?  # JSON, even repeated or cut
      | %(?:25)* ([2-7][0-9A-Fa-f])                                       # a URL, even repeated
      | (&(?:\#\w{2,4}|amp|lt|gt|quot);)                                  # HTML
    """,
    re.VERBOSE,
)
# Few programs escape these characters, so a run of them is the same in nearly every spelling.
_UNRESERVED = re.compile(r"[A-Za-z0-9_.-]+")
_PERCENT_ESCAPED = re.compile(rb"%(?:25)*(?:2[DEde]|3[0-9]|[46][1-9A-Fa-f]|[57][0-9Aa]|5[Ff])")
_BACKSLASH, _PERCENT = b"\\%"
_JSON_STRING = re.compile(rb'"[^"\\]*+(?:\\.[^"\\]*+)*+"')
_ELLIPSIS = re.compile(r"\.\.\. ?")


class Masker:
    """Masks secrets of `shortest` characters or more, and `shortest_part` or more of one that was cut."""

    def __init__(self, *, shortest: int, shortest_part: int) -> None:
        self._shortest = shortest
        self._shortest_part = shortest_part
        # Replaced, not changed, since other threads log while a secret is added.
        self._secrets: dict[str, str] = {}
        """Each as it was given, and unescaped."""
        self._clues: frozenset[bytes] = frozenset()

    def add(self, secret: str) -> None:
        if len(secret) < self._shortest or secret in self._secrets or secret in MASK:
            return
        plain = _unescaped(secret)
        self._secrets = self._secrets | {secret: plain if len(plain) >= self._shortest // 2 else secret}
        runs = _UNRESERVED.findall(_ESCAPE.sub(" ", secret)[: self._shortest_part])
        self._clues |= {max(runs, key=len, default="").encode()}

    def mask(self, text: str) -> str:
        if not self._secrets or not ("..." in text or self._may_hold(text.encode(errors="replace"))):
            return text
        # First as they were given: with the text beside it, a secret's edge can read as an escape.
        for secret in sorted(self._secrets, key=len, reverse=True):
            text = text.replace(secret, MASK)
        spans = sorted(self._find(_unescaped(text)))
        return _without(text, spans) if spans else text

    def mask_json(self, data: bytes) -> bytes:
        """Only strings change, so the result is JSON too."""
        return _JSON_STRING.sub(self._mask_string, data) if self._secrets and self._may_hold(data) else data

    def _mask_string(self, found: re.Match[bytes]) -> bytes:
        if not self._may_hold(found[0]):
            return found[0]
        text = codec.loads(found[0])
        return found[0] if (masked := self.mask(text)) == text else codec.dumps(masked)

    def _may_hold(self, data: bytes) -> bool:
        # Not `bytes in bytes`, which raises and catches an error inside.
        for clue in self._clues:
            if data.find(clue) >= 0:
                return True
        if _BACKSLASH in data and data.find(b"\\u00", data.find(_BACKSLASH)) >= 0:
            return True
        return _PERCENT in data and bool(_PERCENT_ESCAPED.search(data))

    def _find(self, text: str) -> Iterator[tuple[int, int]]:
        least = self._shortest_part
        resumed = [found.end() for found in _ELLIPSIS.finditer(text)]
        for secret in self._secrets.values():
            start = -1
            while (start := text.find(secret[:least], start + 1)) >= 0:
                end = start
                while end - start < len(secret) and text[end : end + 1] == secret[end - start]:
                    end += 1
                # If the word goes on in another way, it only begins as the secret does.
                if end - start == len(secret) or not text[end : end + 1].isalnum():
                    yield start, end
            for start in resumed:  # the end of a secret, in a text whose middle was left out
                at = secret.find(text[start : start + least])
                if 0 < at <= len(secret) - least and text.startswith(secret[at:], start):
                    yield start, start + len(secret) - at


def _unescaped(text: str) -> str:
    return _ESCAPE.sub(_meaning, text).replace("+", " ")  # a query writes a space as +


def _meaning(escape: re.Match[str]) -> str:
    """Backslashes are dropped, since nothing tells how many of them are the text's own."""
    code = escape[1] or escape[3]
    meant = chr(int(code, 16)) if code else escape[2] or html.unescape(escape[4] or "")
    return meant.replace("\\", "")


def _without(text: str, spans: list[tuple[int, int]]) -> str:
    """Mask sorted spans, which are places in the unescaped text and may overlap."""
    places: list[int] = []
    shifts = [0]  # by how much `text` is ahead, after each number of escapes
    for escape in _ESCAPE.finditer(text):
        places.append(escape.start() - shifts[-1])
        shifts.append(shifts[-1] + len(escape[0]) - len(_meaning(escape)))
    parts: list[str] = []
    done = 0
    for span in spans:
        start, end = (place + shifts[bisect.bisect_left(places, place)] for place in span)
        if start >= done:
            parts += text[done:start], MASK
        done = max(done, end)
    return "".join([*parts, text[done:]])
