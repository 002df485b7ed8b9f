"""Reads the number that a text gives as its final answer, in linear time and without raising.

A stated answer that is not one number, such as `\\boxed{2\\sqrt{3}}` or "17 or 18", reads as None. It never
falls back to some other number in the text.
"""

import re
from enum import Enum, auto
from fractions import Fraction

import regex
from msgspec.structs import replace

from orchestrator.grading.answers.notation import UNIT_SYMBOLS, plain
from orchestrator.grading.answers.numerals import NUMERAL, Number, ends_expression, number_at, same
from orchestrator.grading.answers.statements import CORRECTION, WINDOW, Form, Statement, statements


class _Opening(Enum):
    PROSE = auto()
    """The text starts with words, so it may not be an answer at all."""


_WORDS = (  # noqa: SIM905
    "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen "
    "seventeen eighteen nineteen twenty"
).split()
_BARE_INTEGER = re.compile(r" ?(-?[0-9]{1,18})\.?")
_FILLER = re.compile(
    r"""(?: \n\ ?[-*>•]\ | [\s:"'“(}~≈=,] | [A-J]\)\ | \+\ | (?:USD|EUR|Rs\.?)
    | (?i:about|approximately|approx\.|around|roughly|exactly|actually|indeed|just|simply|still|therefore
        |thus|then|clearly|probably|likely|either|equal\ to)(?![a-z]) )*""",
    re.VERBOSE,
)
_SPACED_SIGN = re.compile(r"(?:- |negative |minus )(?=\.?\d)", re.IGNORECASE)
_NUMBER_WORD = re.compile(rf"({'|'.join(_WORDS)})(?= ?(?:[.!\n]|\Z))", re.IGNORECASE | re.ASCII)
_NO_NUMBER = re.compile(
    r"(?i:unknown|undefined|impossible|none|infinit|no solution|between|at (?:least|most)|(?:more|less) than)"
)
_VARIABLE = re.compile(r"(?:[A-Za-z]+ ){0,2}[A-Za-z]\w* ?(?=[=≈])")
_WORD = re.compile(r"(?!sqrt|pi\b)[^\W\d]{2}|[AaI][ '][A-Za-z]|[#<]|\Z")
_SENTENCE_END = re.compile(r"[.!?;](?!\S)|\n")
_UNITS = r"(?:[ ]?°?(?:/?(?!(?:x|or|and|to|times|plus|minus)\b)[A-Za-z]+\b[ ]?){0,3})"
_EQUALS = re.compile(rf"{_UNITS}\)? ?[=≈]")
_OPERATOR = re.compile(
    rf"""{_UNITS}\)?\ ?(?:[-+×*÷/<>]|(?:x|times|plus|minus|divided\ by)\b)\ ?
    (?:[-(]*\.?\d|[\\√π]|(?!(?:{UNIT_SYMBOLS})\b)[b-z]\b|sqrt|pi\b)
    | \ to\ -?\d | \ or\ (?:more|less|fewer)\b
    | \ (?:hours?|minutes?|feet|foot|ft|pounds?)\ (?:and\ )?\d+\ (?:minute|second|in|ounce)""",
    re.VERBOSE,
)
_OR = re.compile(
    r"(?P<unit> ?(?!or\b)[A-Za-z]+)?[,.]? \(?[Oo]r,? (?:(?:maybe|perhaps|possibly) )?(?:[a-z] ?= ?)?"
)
_AND = re.compile(r"(?:[,; ]|,? and) ?(?:[a-z] ?= ?)?")
_LIST_GOES_ON = re.compile(r" ?(?:[,.)\]\n]|or\b|and\b|\Z)")
_UNIT_ONLY = re.compile(
    rf"[ .)\"']*\Z| ?(?:°|/?(?:{UNIT_SYMBOLS})\b|[/(]?[^\W\d]{{2}}|[ap]\.m|[^\W\x00-\u2fff])"
)
# Two calculations in a row are working, not an answer with a remark.
_WORKING = re.compile(r"(?:[^=\n.]|\.\d)*\d[^=\n.]*+=(?:[^\n.]|\.\d)*+[\n.][^=]*=")
_NUMBERED_STEPS = re.compile(r"1[.)] .*\n(?s:.*)^ ?2[.)] ", re.MULTILINE)
_LAST_DIGIT = regex.compile(r"(?r)[0-9０-９¼-¾⅐-⅞]")
_BOLD = re.compile(r"\*\*([^*\n]+)\*\*|\\(?:textbf|mathbf)\{([^{}\n]+)\}")
_LIST_LABEL = re.compile(r"\d+[.)] |.*:\Z")
_MORE_WORKING = re.compile(
    r"=|\b(?:so|therefore|thus|hence|then|total|leav\w+|but|wait|actually)\b.*\d", re.IGNORECASE | re.DOTALL
)
_ASIDE = re.compile(r"(?:\b[A-Za-z]*[A-Za-wyz]|(?:\bnot|n't) )\Z")
_SIGN_BEFORE = re.compile(r"(?:(?:\A|= ?)- |\b[Nn]egative )\Z")


def final_number(text: str, *, guess: bool = True) -> Number | None:
    """The last stated answer; if none is stated and `guess` is set, a bold number or else the last one."""
    if bare := _BARE_INTEGER.fullmatch(text):
        return _integer(bare[1])
    label = None
    for statement in statements(text):
        if (
            statement.form is Form.SENTENCE
            and not label
            and (bare := _BARE_INTEGER.fullmatch(statement.body))
        ):
            return _integer(bare[1])
        found = _stated(statement)
        if found is _Opening.PROSE:
            if label is None and statement.form is Form.LABEL and _LAST_DIGIT.search(statement.body):
                label = statement
        elif label and statement.form is Form.SENTENCE and _LAST_DIGIT.search(label.body.partition("\n")[0]):
            break  # "Final answer: she has 18" replaces an earlier "the answer is 12"
        else:
            return _corrected(found, statement, text)
    return _unstated(text) if guess or label else None


def _integer(digits: str) -> Number:
    return Number(int(digits), digits)  # most answers are integers, and a Fraction is slow


def _stated(statement: Statement) -> Number | _Opening | None:
    if bare := _BARE_INTEGER.fullmatch(statement.body):
        return _integer(bare[1])
    text = plain(statement.body[:WINDOW])
    if statement.form in (Form.TAG, Form.LABEL) and _WORKING.match(_skip_filler(text)):
        found: Number | _Opening | None = _Opening.PROSE
    else:
        found = _opening(text, boxed=statement.form is Form.BOX)
    if found is not _Opening.PROSE:
        return found
    if statement.form is Form.TAG:
        return _unstated(statement.body)
    if statement.form is Form.BOX:
        numerals = list(NUMERAL.finditer(text))
        if len(numerals) != 1 or ends_expression(numerals[0]) or _ASIDE.search(text[: numerals[0].start()]):
            return None
        return _chain(text[numerals[0].start() :], boxed=True)
    return found


def _corrected(found: Number | None, statement: Statement, text: str) -> Number | None:
    """Follows a change of mind that does not say "answer" again, as in "Sorry, it's 18"."""
    if _BARE_INTEGER.fullmatch(statement.body) and statement.form is Form.SENTENCE:
        return found
    for cue in reversed(list(CORRECTION.finditer(text, max(statement.start, len(text) - WINDOW)))):
        rest = plain(text[cue.end() :])
        if (numeral := NUMERAL.match(rest.lstrip())) and re.fullmatch(
            rf"{_UNITS}[.!]?\s*", numeral.string[numeral.end() :]
        ):
            return number_at(numeral)
    return found


def _skip_filler(text: str) -> str:
    filler = _FILLER.match(text)
    return text[filler.end() :] if filler else text


def _opening(text: str, *, boxed: bool = False) -> Number | _Opening | None:
    """The number that plain text starts with, or that the calculation it starts with comes to."""
    text = _skip_filler(text)
    if word := _NUMBER_WORD.match(text):
        return _integer(str(_WORDS.index(word[1].lower())))
    if _NO_NUMBER.match(text):
        return None
    if _NUMBERED_STEPS.match(text):
        return _Opening.PROSE
    if not _SPACED_SIGN.match(text) and not _VARIABLE.match(text) and _WORD.match(text):
        return _Opening.PROSE
    return _chain(text, boxed=boxed)


def _chain(text: str, *, boxed: bool) -> Number | None:
    """The last side of `a = b = c` that is a number on its own."""
    found = None
    while True:
        sign = _SPACED_SIGN.match(text)
        match = NUMERAL.match(text, sign.end() if sign else 0)
        number = match and number_at(match, negate=bool(sign))
        if match and number and not _OPERATOR.match(text, match.end()):
            if (
                found
                and "/" in found.text
                and number.step
                and abs(Fraction(found.value - number.value)) < number.step
            ):
                number = replace(number, unrounded=found.value)
            found = number
            if not _EQUALS.match(text, match.end()):
                if _has_rival(match, number) or (boxed and not _UNIT_ONLY.match(text, match.end())):
                    return None
                return number
        equals = re.search("[=≈]", text)
        if not equals or (not boxed and _SENTENCE_END.search(text[: equals.start()].rstrip())):
            return found
        text = _skip_filler(text[equals.end() :])


def _has_rival(match: re.Match[str], number: Number) -> bool:
    """Whether a different number is offered next, as in "17 or 18" and "2, 3, 5"."""
    text = match.string
    if (link := _OR.match(text, match.end())) and (other := NUMERAL.match(text, link.end())):
        # With another unit it is a conversion: "120 minutes or 2 hours".
        unit = re.match(r" ?[A-Za-z]+", text[other.end() :])
        if link["unit"] and unit and unit[0].strip().rstrip("s") != link["unit"].strip().rstrip("s"):
            return False
    elif (link := _AND.match(text, match.end())) and (other := NUMERAL.match(text, link.end())):
        if not _LIST_GOES_ON.match(text, other.end()):
            return False
    else:
        return False
    rival = number_at(other)
    return rival is None or not same(number, rival)


def _unstated(text: str) -> Number | None:
    last = _LAST_DIGIT.search(text, concurrent=False)
    if last is None:
        return None
    start = max(last.end() - WINDOW, 0)
    window = text[start : last.end() + 60]
    return _bold(window, last.start() - start) or _last(plain(window))


def _bold(text: str, last_digit: int) -> Number | None:
    """The last bold number, unless the working goes on after it."""
    for bold in reversed(list(_BOLD.finditer(text))):
        inside = plain(bold[1] or bold[2])
        if not _LAST_DIGIT.search(inside):
            continue
        rest = text[bold.end() : last_digit + 1]
        stop = _SENTENCE_END.search(rest)
        if not rest or _LIST_LABEL.match(inside) or _MORE_WORKING.search(rest):
            return None
        if stop and len(rest[: stop.start()].split()) > 0:
            return None
        found = _opening(inside + plain(text[bold.end() :]))
        negated = _ASIDE.search(text[: bold.start()][-10:])
        return found if isinstance(found, Number) and not negated else None
    return None


def _last(text: str) -> Number | None:
    matches = list(NUMERAL.finditer(text))
    # The digits of "CO2" and of "not 20" are not offered as answers.
    while matches and _ASIDE.search(text, max(matches[-1].start() - 20, 0), matches[-1].start()):
        matches.pop()
    if not matches or ends_expression(match := matches[-1]):
        return None
    number = number_at(match, negate=bool(_SIGN_BEFORE.search(text, 0, match.start())))
    if number is None or _OPERATOR.match(text, match.end()):
        return None
    if len(matches) > 1 and (previous := number_at(matches[-2])):
        if _OR.match(text, matches[-2].end()) and _has_rival(matches[-2], previous):
            return None
        if text[matches[-2].end() : match.start()].strip() in ("≈", "="):
            chained = (
                None if ends_expression(matches[-2]) else _chain(text[matches[-2].start() :], boxed=False)
            )
            return chained or number
    return number
