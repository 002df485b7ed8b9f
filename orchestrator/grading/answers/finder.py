"""Finds the answer that a reply settles on, by the same rules for every grader.

1. The last statement counts, if it holds the kind of value that the grader reads.
2. Boxes or tags side by side are one statement, which lists them all.
3. What follows a statement may correct it, take it back, or offer a second guess beside it.
4. Only a reply that states nothing is read as prose.
"""

import re
from typing import Protocol, TypeVar

from orchestrator.grading.answers.statements import ENCLOSED, WINDOW, Form, Statement, statements
from orchestrator.grading.answers.words import AND, IS_WRONG, MAYBE, OR
from orchestrator.util import lazy

T = TypeVar("T")


class Reader(Protocol[T]):
    """Reads one kind of value, such as a number or a letter."""

    def stated(self, statement: Statement) -> list[T] | None:
        """The values on offer, which may be none. None if the statement is about something else."""

    def unstated(self, text: str) -> list[T]: ...


SENTENCE_END = lazy.pattern(r"[.!?](?!\S)|[。！？\n]")
_MARKUP = r"(?:[\s$*}]|\\[()\[\],; ]|\\q?quad|\\text\{|</\w+>)"
_SIDE_BY_SIDE = lazy.pattern(
    rf"(?:{_MARKUP}|[,，;/]|{AND}|\b[a-z](?:_\d)? ?=)*+"
    rf"|[^.\n]*\.?(?:{_MARKUP}|\()*+(?:{OR}(?! rather)|{MAYBE})[^.\n]*"
)
_PAUSE = r"(?:wait|no|hmm+|actually|sorry|oh|hold\ on|but|however|nein|non|нет)"
_WRONG = rf"""(?:['’]s\ (?:wrong|incorrect|a\ mistake)|\ {IS_WRONG}
    |(?:['’]s\ not|\ (?:is|was)(?:\ not|n['’]t)|\ can(?:not|['’]t)\ be)
      \ (?:quite\ )?(?:right|correct|it\b))"""
_IT_IS = r"(?:it(?:['’]s|\ is|\ (?:should|must)\ be)|make\ (?:it|that))"
_VALUE = r"""[,，:\ ]*+(?P<value>[^\s,，。]{1,60}?(?:\ [^\s,，。]{1,20}?)??)
    (?=[.!?,)](?!\S)|[。，\n]|\Z|\ (?:because|since|instead)\b)"""
# An afterthought opens a clause, which also makes the search quick.
_CLAUSE = r"[.!?,;:—(\n。，！？…][\ *$]{0,4}+(?i:(?:but|so|and|though|oh|I\ think)\ )?"
_RETRACTION = rf"""(?:{_PAUSE}\ )?
    (?: I\ (?:made\ an?\ (?:mistake|error)|was\ (?:wrong|mistaken)|mis(?:calculated|read|counted)
            |retract|withdraw|take\ (?:that|it|this)\ back)
      | (?:scratch|ignore|disregard|forget)\ (?:that|this\ answer|the\ above)
      | my\ mistake | never\ mind | w?h?oops | no,?\ wait | wait[,.!\ ]+no
      | {_PAUSE}[,.!\ ]+(?:that|this)(?:\ answer)?{_WRONG} | (?:my|that)\ answer{_WRONG}
      | ich\ habe\ mich\ (?:geirrt|verrechnet) | je\ me\ suis\ trompée?
      | me\ equivoqué | я\ ошиб(?:ся|лась) )\b
    | 我?[算搞弄]错了 | 等等[，,]?不对 | 間違えました"""
_CORRECTION = rf"""(?:actually|no|sorry|wait|oops|rather|on\ (?:second\ thoughts?|reflection))
      (?:,?\ {_IT_IS}|(?=,))
    | it(?:['’]s|\ is)\ actually | it\ should\ be | (?:sorry\ )?I\ meant? | make\ that
    | correction: | or\ rather | 应该是 | 更正[为：]"""
_SECOND_GUESS = rf"""(?:{OR}[,\ ]*)?
      (?:{MAYBE}(?:\ {_IT_IS})?|(?:it\ )?(?:could|might|may)\ (?:also\ |instead\ )?be)
    | (?<=[.。\n])\ ?{OR} | (?<=[.。\n]\ ){OR} | alternatively"""
_AFTERTHOUGHT = lazy.pattern(
    rf"""{_CLAUSE}(?i: (?:(?P<correction>{_CORRECTION})|{_SECOND_GUESS}){_VALUE}
                    | (?P<retraction>{_RETRACTION}) )""",
    re.VERBOSE,
)
# These count only next to the statement: further on, they would be about something else.
# After a letter, "No" is the text of an option.
_DENIAL = lazy.pattern(
    rf"""{_MARKUP}*+(?:,\ which\ )?{IS_WRONG}
    | \s*+(?:(?:[^.!?。，,;—\n]|[.,]\d){{0,60}}+[.!?。,，;—\n])?(?:{_MARKUP}|\.)*+(?:{_PAUSE}[,，\ ]+)?
      (?: that{_WRONG} | this{_WRONG}(?=[.,;!]) | (?-i:(?<!\b[A-Z][.,]\ ))(?:no|nope|nein|нет)(?=[.,!])
        | wrong(?=[.!]) | (?:das|eso|esto|isso|это)\ {IS_WRONG} | c['’]est\ faux | 这?不对 | 错了 | いや )""",
    re.IGNORECASE | re.VERBOSE,
)
_LAST_WORD = lazy.pattern(r"\b\w+\Z")
_TAKES_BACK = lazy.pattern(_RETRACTION, re.IGNORECASE | re.VERBOSE)
# An apology for an earlier reply leaves the statement standing, unless the work is taken up again.
_ABOUT_EARLIER = lazy.pattern(
    r"""[^.!?。\n]{0,60}?(?:\b(?:earlier|before|previous(?:ly)?|initial(?:ly)?|at\ first|(?:last|first)\ time
      |vorhin|zuvor|vorher|antes|anteriormente|plus\ tôt|précédemment|ран(?:ее|ьше))\b|之前|刚才|先ほど)""",
    re.IGNORECASE | re.VERBOSE,
)
_STARTS_OVER = lazy.pattern(r"\b(?:wait|hold on|let(?: me|['’]s) (?!know))", re.IGNORECASE)
_OWN_PAST = lazy.pattern(r"\b(?:when|where|by|I (?!get|now|find))\b(?:[^.,:;\n]|[.,]\d)*")
_CONCLUDES = lazy.pattern(
    r"[.\n]\s*(?:So|Thus|Therefore|Hence)\b(?:(?!not\b|n't|wrong)[^.\n]|\.\d){1,200}+\.?\s*\Z"
)
_BESIDE = lazy.pattern(rf"(?:{_MARKUP}|[,(])*+{OR}(?:\ ?{MAYBE})?{_VALUE}", re.VERBOSE)
_NOTHING_MORE = lazy.pattern(r"[\W\d]*+")
_AFTERTHOUGHTS = 4 * WINDOW


def offered(text: str, reader: Reader[T], *, extracted: bool = False, guess: bool = True) -> list[T]:
    """The values that a text offers as its answer: none, one, or several if it hedges.

    A text that was `extracted` is a statement as a whole. Without `guess`, mere prose gives nothing.
    """
    label, earlier = None, statements(text)
    statement = next(earlier, None)
    while statement:
        before = None
        if statement.form in ENCLOSED:
            while (before := next(earlier, None)) and _side_by_side(before, statement, text):
                body = " or ".join(dict.fromkeys((before.body, statement.body)))
                statement = Statement(statement.form, body, before.start, statement.end)
        if (found := reader.stated(statement)) is None:
            label = label or (statement if statement.form is Form.LABEL else None)
        elif label and statement.form is Form.SENTENCE and reader.unstated(label.body.partition("\n")[0]):
            break  # "Final answer: she has 18" replaces an earlier "the answer is 12"
        elif _NOTHING_MORE.fullmatch(text, statement.end):
            return found
        else:
            return _settled(found, text[statement.end :], reader, enclosed=statement.form in ENCLOSED)
        statement = before or next(earlier, None)
    if extracted:
        return reader.stated(Statement(Form.TAG, text)) or []
    return reader.unstated(text) if guess or label else []


def _side_by_side(first: Statement, second: Statement, text: str) -> bool:
    if first.form not in ENCLOSED or not second.body or not 0 <= second.start - first.end < 80:
        return False
    gap = text[first.end : second.start]
    return bool(_SIDE_BY_SIDE.fullmatch(gap)) and not _TAKES_BACK.search(gap)


def _settled(found: list[T], rest: str, reader: Reader[T], *, enclosed: bool) -> list[T]:
    """What is left of a statement once the text after it has been heard."""
    if len(rest) > 2 * _AFTERTHOUGHTS:
        rest = f"{rest[:_AFTERTHOUGHTS]}…{rest[-_AFTERTHOUGHTS:]}"
    taken_back = _denial(rest, 0, found)
    if enclosed and found and (beside := _BESIDE.match(rest)):
        found = found + _value(beside, reader)
    for cue in _AFTERTHOUGHT.finditer(rest := f".{rest}"):
        if cue["retraction"]:
            taken_back = taken_back or (None if _is_apology(cue, found, reader) else cue)
        elif not cue["correction"]:
            found = found and found + _value(cue, reader)
        elif corrected := _value(cue, reader):
            found, taken_back = corrected, _denial(rest, cue.end(), corrected)
    if taken_back:
        later = taken_back.string[taken_back.end() :]
        # The same value counts again only as a conclusion, and not in "4 is too small".
        return [value for value in reader.unstated(later) if value not in found or _CONCLUDES.search(later)]
    return found


def _is_apology(cue: re.Match[str], found: list[T], reader: Reader[T]) -> bool:
    text, start = cue.string, cue.start("retraction")
    if not _ABOUT_EARLIER.match(text, start) or _STARTS_OVER.search(text, max(start - 12, 0)):
        return False
    return all(value in found for value in reader.unstated(_OWN_PAST.sub("", text[start:])))


def _denial(text: str, start: int, found: list[T]) -> re.Match[str] | None:
    """Where "No" is the answer, the word does not take it back."""
    denial = _DENIAL.match(text, start)
    word = denial and _LAST_WORD.search(denial[0])
    is_the_answer = word and any(isinstance(own, str) and own.lower() == word[0].lower() for own in found)
    return None if is_the_answer else denial


def _value(cue: re.Match[str], reader: Reader[T]) -> list[T]:
    return reader.stated(Statement(Form.SENTENCE, cue["value"])) or []
