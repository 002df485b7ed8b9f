"""Reads a number from a statement or from prose, in linear time and without raising.

A stated answer that is not one number, such as `\\boxed{2\\sqrt{3}}` or "17 or 18", gives no number. It never
falls back to some other number in the text.
"""

import re
from fractions import Fraction

import regex
from msgspec.structs import replace

from orchestrator.grading.answers.notation import UNIT_SYMBOLS, plain
from orchestrator.grading.answers.numerals import NUMERAL, Number, ends_expression, number_at, same
from orchestrator.grading.answers.statements import WINDOW, Form, Statement
from orchestrator.grading.answers.words import AND, IS, IS_WRONG, MAYBE, MINUS, NOT, OR
from orchestrator.util import lazy

_WORDS = (  # noqa: SIM905
    "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen "
    "seventeen eighteen nineteen twenty"
).split()
_BARE_INTEGER = lazy.pattern(r" ?(-?[0-9]{1,18})\.?")
_FILLER = lazy.pattern(
    r"""(?: \n\ ?[-*>•]\ | [\s:"'(\[}~≈=,—约約] | [A-J]\)\ | \+\ | (?:USD|EUR|Rs\.?)
    | (?i:about|approximately|approx\.|around|roughly|exactly|actually|indeed|just|simply|still|therefore
        |thus|then|clearly|probably|likely|either|equal\ to)(?![a-z]) )*""",
    re.VERBOSE,
)
_SPACED_SIGN = lazy.pattern(rf"(?:- |{MINUS} ?)(?=\.?\d)")
_NUMBER_WORD = lazy.pattern(rf"({'|'.join(_WORDS)})(?= ?(?:[.!\n]|\Z))", re.IGNORECASE | re.ASCII)
_NO_NUMBER = lazy.pattern(
    r"(?i:unknown|undefined|impossible|none|infinit|no solution|between|one of|at (?:least|most)"
    r"|(?:more|less|greater|fewer) than)"
)
_VARIABLE = lazy.pattern(r"(?:[A-Za-z]+ ){0,2}[A-Za-z]\w* ?(?=[=≈])")
_WORD = lazy.pattern(r"(?!sqrt|pi\b)[^\W\d]{2}|[AaI][ '][A-Za-z]|[^\W\d\x00-\u03ff]|[#<]|\Z")
_SENTENCE_END = lazy.pattern(r"[.!?;](?!\S)|\n")
_UNITS = r"(?:[ ]?°?(?:/?(?!(?:x|or|and|to|times|plus|minus)\b)[A-Za-z]+\b[ ]?){0,3})"
_EQUALS = lazy.pattern(rf"{_UNITS}\)? ?[=≈]")
_TWO_SIDES = lazy.pattern(r"(-?[0-9]{1,18}) ?= ?(-?[0-9]{1,18})(?= ?(?:=|\.?\s*\Z)|\.\s|\n)")
_COLUMN = lazy.pattern(r"(?:-?\d++(?:\.\d++)?+\s*+)++")
_OPERATOR = lazy.pattern(
    rf"""{_UNITS}\)?\ ?(?:[-+×*÷/<>]|(?:x|times|plus|minus|divided\ by)\b)\ ?
    (?:[-(]*\.?\d|[\\√π]|(?!(?:{UNIT_SYMBOLS})\b)[b-z]\b|sqrt|pi\b)
    | \ to\ -?\d | \ ?[~〜到至]\ ?\d | \ ?{IS_WRONG} | \ or\ (?:more|less|fewer)\b
    | \ (?:hours?|minutes?|feet|foot|ft|pounds?)\ (?:and\ )?\d+\ (?:minute|second|in|ounce)""",
    re.VERBOSE,
)
_OR = lazy.pattern(
    rf"""(?P<unit> ?(?!{OR})[^\W\d]+?)??["')\]]*[,.?]?\s*\(?(?:{OR},? ?(?:{MAYBE} ?)?|{MAYBE} ?)"""
    r"""["'(\[]*(?:[a-z] ?= ?)?"""
)
_AND = lazy.pattern(rf"""["'\]]*(?:,? ?{AND}| ?\||[,; ]) ?["'\[]*(?:[a-z] ?= ?)?""")
_LIST_GOES_ON = lazy.pattern(rf""" ?(?:[,;.)\]}}"\n]|{OR}|{AND}|\d|\Z)""")
_UNIT_ONLY = lazy.pattern(
    rf"[ .)\]\"']*\Z| ?(?:°|/?(?:{UNIT_SYMBOLS})\b|[/(]?[^\W\d]{{2}}|[ap]\.m|[^\W\x00-\u2fff])"
)
# Two calculations in a row are working, not an answer with a remark.
_WORKING = lazy.pattern(r"(?:[^=\n.]|\.\d)*\d[^=\n.]*+=(?:[^\n.]|\.\d)*+[\n.][^=]*=")
_NUMBERED_STEPS = lazy.pattern(r"1[.)] .*\n(?s:.*)^ ?2[.)] ", re.MULTILINE)
_LAST_DIGIT = regex.compile(r"(?r)[\d¼-¾⅐-⅞]")
_BOLD = lazy.pattern(r"\*\*([^*\n]+)\*\*|\\(?:textbf|mathbf)\{([^{}\n]+)\}")
_LIST_LABEL = lazy.pattern(r"\d+[.)] |.*:\Z")
_MORE_WORKING = lazy.pattern(
    r"=|\b(?:so|therefore|thus|hence|then|total|leav\w+|but|wait|actually)\b.*\d", re.IGNORECASE | re.DOTALL
)
_ASIDE = lazy.pattern(rf"(?:\b[A-Za-z]*[A-Za-wyz]|{NOT}(?: be| equal(?: to)?)? ?)\Z")
_ONLY_NUMBERS = lazy.pattern(r" *+(?:-?\d++(?:\.\d++)?+ *+)++\.?\s*+")
_AFTER_OR = lazy.pattern(rf"{OR} ?\Z")
_SELF_CONTAINED = lazy.pattern(r"[A-Z][A-Za-z ]*[ :] ?\$?-?[\d,.]+[a-z .]*")
_DOUBT = lazy.pattern(rf"{NOT}|{OR}|{MAYBE}|{AND}")
_SIGN_BEFORE = lazy.pattern(rf"(?:(?:\A|= ?)- |\b[Nn]egative |(?:{IS}|:) ?{MINUS} ?|[负負]|零下|マイナス)\Z")


class NumberReader:
    def stated(self, statement: Statement) -> list[Number] | None:
        if bare := _BARE_INTEGER.fullmatch(statement.body):
            return [_integer(bare[1])]
        text = _skip_filler(plain(statement.body[:WINDOW]))
        if "\n" in text.rstrip() and _COLUMN.fullmatch(text) and len(set(text.split())) > 1:
            return []
        working = statement.form in (Form.TAG, Form.LABEL) and _WORKING.match(text)
        if not working and not _is_prose(text):
            return _listed(_opening(text, boxed=statement.form is Form.BOX))
        if statement.form is Form.TAG:
            return self.unstated(statement.body)
        if statement.form is not Form.BOX:
            return None
        numerals = list(NUMERAL.finditer(text))
        if len(numerals) != 1 or ends_expression(numerals[0]) or _ASIDE.search(text[: numerals[0].start()]):
            return []
        return _listed(_chain(text[numerals[0].start() :], boxed=True))

    def unstated(self, text: str) -> list[Number]:
        """The last bold number, or else the last number."""
        if (last := _LAST_DIGIT.search(text, concurrent=False)) is None:
            return []
        start, end = max(last.end() - WINDOW, 0), last.end() + 60
        if bold := _bold(text[start:end], last.start() - start):
            return [bold]
        # Rewriting the notation is the costly part, and a line with words before its number is enough.
        line = max(text.rfind("\n", start, last.start()) + 1, start)
        if _SELF_CONTAINED.fullmatch(text, line, end) and not _DOUBT.search(text, line, end):
            start = line
        return _listed(_last(plain(text[start:end])))


def _integer(digits: str) -> Number:
    return Number(int(digits), digits)  # most answers are integers, and a Fraction is slow


def _listed(number: Number | None) -> list[Number]:
    return [number] if number else []


def _skip_filler(text: str) -> str:
    filler = _FILLER.match(text)
    return text[filler.end() :] if filler else text


def _is_prose(text: str) -> bool:
    """Whether plain text starts with words, so that it may not be an answer at all."""
    if _NUMBERED_STEPS.match(text):
        return True
    openings = (_NUMBER_WORD, _NO_NUMBER, _SPACED_SIGN, _VARIABLE)
    return bool(_WORD.match(text)) and not any(opening.match(text) for opening in openings)


def _opening(text: str, *, boxed: bool = False) -> Number | None:
    """The number that plain text starts with, or that the calculation it starts with comes to."""
    if word := _NUMBER_WORD.match(text):
        return _integer(str(_WORDS.index(word[1].lower())))
    return None if _NO_NUMBER.match(text) else _chain(text, boxed=boxed)


def _chain(text: str, *, boxed: bool) -> Number | None:
    """The last side of `a = b = c` that is a number on its own."""
    found = None
    while True:
        if (both := _TWO_SIDES.match(text)) and int(both[1]) != int(both[2]):
            return None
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
                if _has_alternative(match, number) or (boxed and not _UNIT_ONLY.match(text, match.end())):
                    return None
                return number
        equals = re.search("[=≈]", text)
        if not equals or (not boxed and _SENTENCE_END.search(text[: equals.start()].rstrip())):
            return found
        text = _skip_filler(text[equals.end() :])


def _has_alternative(match: re.Match[str], number: Number) -> bool:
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
    alternative = number_at(other)
    return alternative is None or not same(number, alternative)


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
        opening = _skip_filler(inside + plain(text[bold.end() :]))
        if (
            _is_prose(opening)
            or _ASIDE.search(before := text[: bold.start()][-12:])
            or _AFTER_OR.search(before)
        ):
            return None
        return _opening(opening)
    return None


def _last(text: str) -> Number | None:
    matches = list(NUMERAL.finditer(text))
    # The digits of "CO2" and of "not 20" are not offered as answers.
    while matches and _ASIDE.search(text, max(matches[-1].start() - 20, 0), matches[-1].start()):
        matches.pop()
    if not matches or ends_expression(match := matches[-1]):
        return None
    number = number_at(
        match, negate=bool(_SIGN_BEFORE.search(text, max(match.start() - 12, 0), match.start()))
    )
    if number is None or _OPERATOR.match(text, match.end()):
        return None
    if len(matches) > 1 and (previous := number_at(matches[-2])):
        between = text[matches[-2].end() : match.start()].strip()
        # A mere space lists two numbers only on a line that has nothing else, unlike "in 2020 18 came".
        listed = between or _ONLY_NUMBERS.fullmatch(text, text.rfind("\n", 0, matches[-2].start()) + 1)
        if listed and _has_alternative(matches[-2], previous):
            return None
        if between in ("≈", "="):
            chained = (
                None if ends_expression(matches[-2]) else _chain(text[matches[-2].start() :], boxed=False)
            )
            return chained or number
    return number
