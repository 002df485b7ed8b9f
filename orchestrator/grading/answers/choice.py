"""The `choice` grader: 1 if the reply settles on the answer's letter alone, else 0.

It takes linear time and never raises on a reply.
"""

import re
from typing import Any

from orchestrator.grading.answers.notation import plain
from orchestrator.grading.answers.reasoning import UNFINISHED, without_reasoning
from orchestrator.grading.answers.references import expected_texts, quote, unusable, wrong
from orchestrator.grading.answers.statements import CORRECTION, WINDOW, Form, statements
from orchestrator.types import Score, Trajectory

_VERBS = r"(?:is|was|seems|looks|would|because|since|as|and|or|which)\b"
# A letter that is not part of a word, an abbreviation, the article "A" or the pronoun "I".
_LETTER = rf"""(?<![\w'])(?<![A-Za-z]\.)
    (?: (?!I\ (?:was|would))[AI](?!\ (?!{_VERBS})[\w"]) | [B-HJ-Z]
      | [a-z](?!\ (?!(?:or|and|because)\b)[\w"]) )
    (?![\w+\#^=]|\.[A-Za-z]\.|['-][A-Za-z]{{2}}|'[a-z]|\ ?[=+]\ ?\w)"""
_NOUN = r"(?i:option|choice|letter)"
_FILLER = rf"""(?:[\s:"'“(\[{{}}>,-]|(?:{_NOUN}|(?i:the|either|both|clearly|definitely|probably|most|likely
    |therefore|actually|indeed|maybe|perhaps|possibly|also))\b)*+"""
_OPENING = re.compile(rf"{_FILLER}(?P<letter>{_LETTER})", re.VERBOSE)
_RIVAL = re.compile(
    rf"""(?: [)\]"']?\ ?(?:,?\ ?(?:and/or|and|or)\b|[,/&;]|\ (?=\(?[A-Z]\)?(?:[.\n]|\Z|\ \(?[A-Z]\b)))
           | (?:(?!\b[A-Z]\b|not\b|n't|neither|unlike|than\b)[^.\n])*?\.?
             \ \(?(?:[Oo]r|(?:[Mm]aybe|[Pp]erhaps|[Pp]ossibly|could\ (?:also\ )?be))\b )
    {_FILLER}(?P<letter>{_LETTER})
    (?![)\]]?\ (?:is|are|was|were|does|do|would)(?!\ (?:also|both|all|correct)))""",
    re.VERBOSE,
)
_SECOND_LABEL = re.compile(r"[).:][^.\n]*?(?:,|\band|\bor) \(?(?P<letter>[A-Z])\) (?!is|are)")
_OR_LABEL = re.compile(r"\. (?:(?!\b[A-Z]\b)[^.\n])*? or (?P<letter>[A-Z])\. ")
_LABEL = re.compile(r"^[ *>-]*\(?([A-Za-z])(?:[):]| - |\.(?![A-Za-z])|[ .]*$)", re.MULTILINE)
_NEXT_OPTION = re.compile(
    r"(?:([).:] \S.*)|[).]*) ?\n[ *>-]*\(?(?P<letter>[A-Z])(?(1)[).:] (?!is\b)|\)?\.? ?$)", re.MULTILINE
)
_REJECTED = re.compile(
    r"[)\]]?(?: [^.,\n]{0,40}?)?? ?\b(?:is|was|are)(?:n't| not| wrong| incorrect| false)|\?"
)
_REJECTED_AT_ONCE = re.compile(r"[)\]]? (?:is|was)(?:n't| not| wrong| incorrect| false)|[)\]]?\?")
_NEGATED = re.compile(r"(?i:\bnot|n't|\bnever|eliminate|rule out|except)\b[^.,;\n]{0,20}\Z")
_VERDICT = re.compile(
    rf"""(?P<letter>{_LETTER})[)\]]?
      \ is\ (?:correct|right|the\ (?:(?:correct|right|best)\ )?(?:answer|option|choice|one))\b
    | (?i:(?:correct|right|best|my|final)\ (?:option|choice|one)(?:\ is|:)|\b(?:choose|pick|select|go\ with))
      {_FILLER}(?P<chosen>{_LETTER})""",
    re.VERBOSE,
)
_MENTION = re.compile(
    rf"""(?:(?<![\w)])[(\[](?=[A-Z][)\]])|\b{_NOUN}\ \(?
      |\b(?:is|[Ii]t's|be|[Ss]o),?\ (?=[A-Z](?:[.!)]|\Z|\ or\b)))
    (?P<letter>{_LETTER})""",
    re.VERBOSE,
)
_BOLD_LETTER = re.compile(r"\*\*\(?([A-Z])(?:\)|[.:]?(?=\*\*)|[.:](?= ))")
_NO_CHOICE = re.compile(r"[\s:]*(?:none|neither|unknown|not\b)", re.IGNORECASE)


class ChoiceGrader:
    def score(self, trajectory: Trajectory) -> Score:
        expected = expected_letters(trajectory.task.answer)
        reply = without_reasoning(trajectory.completion)
        if reply is None:
            return wrong(UNFINISHED, expected)
        letters = chosen_letters(reply)
        if len(letters) == 1 and letters.issubset(expected):
            return Score(1.0)
        return wrong(f"read {' and '.join(sorted(letters)) or 'no letter'}", expected)


def expected_letters(answer: Any) -> list[str]:
    """Raises `Refused` unless every acceptable answer is one letter."""
    expected: list[str] = []
    for text in expected_texts(answer):
        letters = chosen_letters(without_reasoning(text) or "")
        if len(letters) != 1:
            raise unusable(f"its answer {quote(text)} is not one letter, such as B")
        expected += letters
    return expected


def chosen_letters(text: str) -> set[str]:
    """The capital letters that a text offers as its answer: several if it hedges."""
    if len(text) == 1 and text.isascii() and text.isalpha():
        return {text.upper()}
    for statement in statements(text):
        body = plain(statement.body[:WINDOW])
        if (match := _OPENING.match(body)) and not _REJECTED_AT_ONCE.match(body, match.end()):
            return _correction(text[statement.start :]) or _with_rival(match, "letter")
        if statement.form in (Form.BOX, Form.TAG):
            return _unstated(statement.body)
        if _NO_CHOICE.match(body) and not _VERDICT.search(body):
            return _correction(text[statement.start :])
    return _correction(text) or _unstated(text)


def _with_rival(match: re.Match[str], group: str | int) -> set[str]:
    letters = {match[group].upper()}
    for pattern in (_RIVAL, _SECOND_LABEL, _OR_LABEL, _NEXT_OPTION):
        if rival := pattern.match(match.string, match.end(group)):
            letters.add(rival["letter"].upper())
    return letters


def _correction(text: str) -> set[str]:
    """A change of mind that does not say "answer" again, as in "Sorry, it's C"."""
    text = plain(text[-WINDOW:])
    for cue in reversed(list(CORRECTION.finditer(text))):
        if match := _OPENING.match(text, cue.end()):
            return _with_rival(match, "letter")
    return set()


def _unstated(reply: str) -> set[str]:
    if len(reply) > 4 * WINDOW:
        # A choice is made at the start or the end. Cutting between words creates no lone letters.
        head, tail = reply[: 2 * WINDOW].rpartition(" ")[0], reply[-2 * WINDOW :].partition(" ")[2]
        reply = f"{head} …\n… {tail}"
    text = plain(_BOLD_LETTER.sub(r"**(\1)", reply)).strip()
    return _verdicts(text) or _labels(text) or _mentions(text)


def _offered(match: re.Match[str], group: str) -> set[str]:
    """The letter with any offered beside it, or nothing if the text rules it out."""
    text, (start, end) = match.string, match.span(group)
    if _NEGATED.search(text, max(start - 30, 0), start) or _REJECTED_AT_ONCE.match(text, end):
        return set()
    letters = _with_rival(match, group)
    if before := re.search(r"\b([A-Z])\)?,? (?:or|and) \(?\Z", text[max(start - 12, 0) : start]):
        letters.add(before[1])
    return letters


def _verdicts(text: str) -> set[str]:
    matches = _VERDICT.finditer(text)
    return {letter for m in matches for letter in _offered(m, "letter" if m["letter"] else "chosen")}


def _labels(text: str) -> set[str]:
    """Letters that start lines. A list of the options gives several, unless a lone letter ends the reply."""
    labels = list(_LABEL.finditer(text))
    alone = [label for label in labels if not text[label.end() :].partition("\n")[0].strip(" .")]
    if len(alone) == 1 and not text[alone[0].end() :].strip(" ."):
        return {alone[0][1].upper()}
    letters: set[str] = set()
    for label in alone if len(alone) == 1 and alone[0].start() == 0 else labels:
        if not _REJECTED.match(text, label.end(1)):
            letters |= _with_rival(label, 1)
    if not labels and (match := _OPENING.match(text)) and _RIVAL.match(text, match.end()):
        return _with_rival(match, "letter")
    return letters


def _mentions(text: str) -> set[str]:
    return {letter for match in _MENTION.finditer(text) for letter in _offered(match, "letter")}
