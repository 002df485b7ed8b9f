"""One number in plain text: its exact value, whether it stands alone, and whether it equals another.

Digits and exponents are bounded, so no text can cause long arithmetic or an exception.
"""

import re
from fractions import Fraction

from msgspec import Struct

from orchestrator.grading.answers.notation import UNIT_SYMBOLS
from orchestrator.grading.answers.words import SCALES
from orchestrator.util import lazy

_MAX_CHARACTERS = 200
_MAX_EXPONENT_DIGITS = 3
_ROUNDED_DIGITS = 6
"""A decimal this precise stands for a fraction that no decimal equals: 0.333333 is 1/3, and 0.33 is not."""
_SCALE = rf"(?iu:\ ?(?:{'|'.join(SCALES)})(?![a-zà-ÿа-я]))"
_FACTORS = [
    (lazy.pattern(rf"(?i)(?<![a-zà-ÿа-я])(?:{words})(?![a-zà-ÿа-я])"), factor)
    for words, factor in SCALES.items()
]

_WHOLE = r"(?:[1-9]\d{0,2}(?:(?:,\d{3})+|(?:,\d\d)+,\d{3}|(?:\ \d{3})+(?!/))(?!\d)|\d+)"
_DECIMAL = rf"(?:{_WHOLE}(?:\.\d+)?|(?<![\w.])\.\d+)"
NUMERAL = lazy.pattern(
    rf"""
    (?P<sign>(?<![\w)\]}}%°-])[-+])?
    (?: 10\^(?P<power>[-+]?\d+)
      | (?:(?P<whole>\d+)\ (?:and\ )?(?=\d+/\d))?
        (?P<digits>{_DECIMAL})
        (?: \ ?/\ ?(?P<divisor>-?{_DECIMAL}) | (?:[eE]|\ ?[×x*]\ ?10\^)(?P<exponent>[-+]?\d+) )? )
    (?P<half>\ and\ a\ half\b)?
    (?P<scales>{_SCALE}{{0,3}})
    (?P<percent>\ ?%|\ (?i:per\ ?cent|prozent|pour\ ?cent|por\ ci?ento)\b)?
    """,
    re.VERBOSE | re.ASCII,
)
_BOUND_AFTER = lazy.pattern(
    rf"""[.,:/]\d | (?<=[百千万萬亿億천만억])\ ?\d | \.[\\(] | [(_{{\u0300-\u036f] | \}}\{{ | \ ?[\^\\√π±∞]
    | \ ?/\ ?(?:[\\(√π]|pi\b|sqrt|(?!(?:{UNIT_SYMBOLS})\b)[A-Za-z]\b)
    | \ (?:pi|sqrt|squared|cubed|factorial|halves|(?:third|fourth|fifth|tenth)s)\b
    | (?!(?:{UNIT_SYMBOLS}|st|nd|rd|th|[ap]m|[a-z]{{5,}})\b)[A-Za-zα-ω]""",
    re.VERBOSE,
)
_BOUND_BEFORE = lazy.pattern(
    r"""(?: \d[.,:] | \d[百千万萬亿億천만억]\ ? | [A-Za-z] | _ | [\^{/√∛±≤≥≠+×÷]\ ?\(?
    | [\w)]\ ?\*\ ? | \\[A-Za-z]+[\ (\[]*
    | (?:\ |\b[a-z])[<>]=?\ ? | \b(?:[b-z]|pi)\ ?-\ ? | [π}]\ ?-\ ?
    | \b(?:sqrt|root\ of|log|ln|sin|cos|tan|exp)\ ?\(?
    | \d\ (?:plus|minus|times|divided\ by)\  )\Z""",
    re.VERBOSE,
)


class Number(Struct, frozen=True):
    value: Fraction | int
    text: str
    percent: bool = False
    step: Fraction | None = None
    """For a decimal, what its last digit is worth."""
    unrounded: Fraction | int | None = None
    """The 1/3 of "1/3 ≈ 0.33"."""


def number_at(match: re.Match[str], *, negate: bool = False) -> Number | None:
    """The value of a `NUMERAL` match, or None if it has none or the text after it changes its meaning."""
    exponent = match["power"] or match["exponent"] or "0"
    if (
        len(match[0]) > _MAX_CHARACTERS
        or len(exponent.lstrip("+-")) > _MAX_EXPONENT_DIGITS
        or _BOUND_AFTER.match(match.string, match.end())
    ):
        return None
    value, step = _decimal(match["digits"] or "1")
    if match["divisor"]:
        if not (divisor := _decimal(match["divisor"])[0]):
            return None
        value, step = value / divisor + int(match["whole"] or 0), None
    if match["half"]:
        value += Fraction(1, 2)
    if exponent != "0" or match["scales"]:
        factor = Fraction(10) ** int(exponent)
        for word, scale in _FACTORS:
            factor *= scale ** len(word.findall(match["scales"]))
        value, step = value * factor, step and step * factor
    if negate != (match["sign"] == "-"):
        value = -value
    return Number(value, "-" * negate + match[0], bool(match["percent"]), step)


def _decimal(digits: str) -> tuple[Fraction, Fraction | None]:
    whole, _, places = digits.replace(",", "").replace(" ", "").partition(".")
    if not places:
        return Fraction(int(whole)), None
    return Fraction(int(whole + places), 10 ** len(places)), Fraction(1, 10 ** len(places))


def ends_expression(match: re.Match[str]) -> bool:
    """Whether what comes before makes the numeral only a part: the 3 of `x + 3`, `2^3` or `\\sqrt{3}`."""
    return _BOUND_BEFORE.search(match.string, max(match.start() - 20, 0), match.start()) is not None


def same(one: Number, other: Number, tolerance: Fraction | int = 0) -> bool:
    if one is other or one.value == other.value or _close(one, other, tolerance):
        return True
    if one.percent == other.percent:
        return False
    percent, bare = (one, other) if one.percent else (other, one)
    # Beside a whole number the sign is a unit: 200% is "200", and must not also be "2".
    if bare.value.denominator == 1:
        return False
    share = Number(Fraction(percent.value, 100), percent.text, step=percent.step and percent.step / 100)
    return _close(share, bare, tolerance)


def _close(one: Number, other: Number, tolerance: Fraction | int) -> bool:
    return (
        -tolerance <= one.value - other.value <= tolerance
        or one.unrounded == other.value
        or other.unrounded == one.value
        or _rounds(one, other.value)
        or _rounds(other, one.value)
    )


def _rounds(decimal: Number, exact: Fraction | int) -> bool:
    if decimal.step is None or abs(decimal.value) < decimal.step * 10 ** (_ROUNDED_DIGITS - 1):
        return False
    terminates = pow(10, exact.denominator.bit_length(), exact.denominator) == 0
    return not terminates and decimal.value / decimal.step in (
        round(exact / decimal.step),
        int(exact / decimal.step),
    )
