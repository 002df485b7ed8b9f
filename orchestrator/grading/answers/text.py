"""The `exact` and `contains` graders. Both take linear time and never raise on a reply."""

import unicodedata

import regex

from orchestrator.grading.answers.reasoning import UNFINISHED, without_reasoning
from orchestrator.grading.answers.references import expected_texts, quote, wrong
from orchestrator.types import Score, Trajectory

_MANY_MARKS = regex.compile(r"\p{M}{32}")
# Scripts written without spaces have no word boundaries to respect, so each character is a token.
_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Hangul}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}"
_TOKEN = regex.compile(
    rf"(?V1)[\p{{L}}--[{_UNSPACED}]][[\p{{L}}\p{{M}}\d]--[{_UNSPACED}]]*+"
    r"|(?:(?<![\w)\-.])[-−]?\.?)?\d++(?:[.,]\d++)*+|\S"
)


def canonical(text: str, *, ignore_case: bool) -> str:
    """One spelling for texts that look the same: trimmed, with Unix line ends and composed accents."""
    text = text.strip().replace("\r\n", "\n")
    if ignore_case:
        text = text.casefold()
    # Normalising is quadratic in the length of a run of combining marks.
    if text.isascii() or _MANY_MARKS.search(text, concurrent=False):
        return text
    return unicodedata.normalize("NFC", text)


def compare(found: str, expected: list[str], *, ignore_case: bool) -> Score:
    text = canonical(found, ignore_case=ignore_case)
    if any(text == canonical(answer, ignore_case=ignore_case) for answer in expected):
        return Score(1.0)
    return wrong(f"read {quote(found)}", map(quote, expected))


class ExactGrader:
    def __init__(self, *, ignore_case: bool = False) -> None:
        self._ignore_case = ignore_case

    def score(self, trajectory: Trajectory) -> Score:
        expected = expected_texts(trajectory.task.answer)
        reply = without_reasoning(trajectory.completion)
        if reply is None:
            return wrong(UNFINISHED, map(quote, expected))
        return compare(reply, expected, ignore_case=self._ignore_case)


class ContainsGrader:
    """Compares whole words and numbers, since "no" is in "know" and "4" is in "42"."""

    def __init__(self, *, ignore_case: bool = False) -> None:
        self._ignore_case = ignore_case

    def score(self, trajectory: Trajectory) -> Score:
        expected = expected_texts(trajectory.task.answer)
        reply = without_reasoning(trajectory.completion)
        if reply is None:
            return wrong(UNFINISHED, map(quote, expected))
        text = canonical(reply, ignore_case=self._ignore_case)
        wanted = (_tokens(canonical(answer, ignore_case=self._ignore_case)) for answer in expected)
        # Splitting the reply is the costly part, and most wrong replies are ruled out without it.
        if possible := [tokens for tokens in wanted if all(token in text for token in tokens)]:
            spaced = f" {' '.join(_tokens(text))} "
            if any(f" {' '.join(tokens)} " in spaced for tokens in possible):
                return Score(1.0)
        return wrong("not in the reply", map(quote, expected))


def _tokens(text: str) -> list[str]:
    return _TOKEN.findall(text, concurrent=False)
