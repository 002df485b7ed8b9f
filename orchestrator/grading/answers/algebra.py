"""Decides whether two formulas are equal, with math-verify and with guards for what it gets wrong.

Left to itself, it rounds tiny numbers to zero, reads a time of day as a division and `1e-7` as e - 7, drops
`\\pm` and a number's base, takes a last variable for a unit, and may compare only the last item of a list.
"""

import dataclasses
import functools
import re
import zlib
from itertools import pairwise
from typing import Any

import math_verify
import sympy  # type: ignore[import-untyped]

from orchestrator.grading.answers.final_number import NumberReader
from orchestrator.grading.answers.notation import UNIT_SYMBOLS, plain
from orchestrator.grading.answers.numerals import NUMERAL, Number, same
from orchestrator.grading.answers.statements import Form, Statement
from orchestrator.grading.answers.words import AND, MAYBE, OR, SCALES

_EXTRACTION = [math_verify.LatexExtractionConfig()]
_KEEPING_UNITS = [
    math_verify.LatexExtractionConfig(
        normalization_config=dataclasses.replace(_EXTRACTION[0].normalization_config, units=False)
    )
]
_TEXT = r"\\(?:text(?:rm|bf|it|normal)?|mbox|mathrm)\s*"
_GAP = r"(?:\s|~|\\[,;:! ]|\\q?quad)"
_JOINER = rf"(?:{OR}|{AND})(?: ?{MAYBE})?"
_REWRITES = [
    (re.compile(pattern), replacement)
    for pattern, replacement in [
        (r"(?<=\d),\\! *(?=\d{3}(?!\d))", ""),  # MATH's mark for thousands, which no list has
        (r"\\(?:left|right)(?![a-z])|\\displaystyle|\\!|\\?\$", ""),
        (r"(?<=\d)(?:\{,\}|\\[, ]| )(?=\d{3}(?!\d))", ""),
        (rf"(?<=\d){_TEXT}\{{[eE]\}}(?=\d)", "e"),
        (r"(?<![\w.])(\d*\.?\d+)[eE]([-+]?\d{1,3})(?![\w.])", r"\1 \\times 10^{\2}"),
        (rf"(?:,{_GAP}*)?(?:{_TEXT}\{{[\s,]*{_JOINER}\s*\}}|(?<!\\){_JOINER})", ","),
        (r"\\[lc]dots|\.\.\.|…", r"\\dots"),
        (r"\\mathrm\{([ei])\}", r" \1"),
        (rf"\A{_GAP}+|(?<!\\)(?:{_GAP}|[.,])+\Z", ""),
        (rf"\A(?:{_TEXT}\{{ ?\([A-E]\) ?\}}){_GAP}*(?=\S)", ""),  # the letter of an option, before its value
        (rf"\A(-?[\d.]+){_GAP}+(?=[\d.]+\Z)", r"\1,"),  # math-verify would add the two
        ("−", "-"),
        ("²", "^2"),
        ("³", "^3"),
        ("±", r"\\pm "),
        ("π", r"\\pi "),
        (r"√(?:\(([^()]*)\)|(\w+))", r"\\sqrt{\1\2}"),
    ]
]
_UNIT = re.compile(
    rf"(?<=\S)(?:(?:{_GAP}|/|\\cdot)*+{_TEXT}\{{[^{{}}]*(?:\{{[^{{}}]*\}}[^{{}}]*)?\}}(?:\^\{{?-?\d\}}?)?"
    rf"|{_GAP}++(?:(?![a-zA-Z]\b)(?:{UNIT_SYMBOLS})|[a-z]{{4,}})\b(?:\^\d)?)+\Z"
)
# As in "5cm" and "5 m". One letter without a space, as in "5m", is a variable.
_BARE_UNIT = re.compile(rf"(?<=\d)(?: |(?=[A-Za-z]{{2}}))(?:{UNIT_SYMBOLS})\Z")
_NOT_A_UNIT = re.compile(
    rf"(?i:\b(?:{'|'.join(SCALES)}|more|less|not|to|than|least|most|percent|[ap]\.?m)\b)|(?<![-^{{])\d|\{{ ?,"
)
_CLOCK = re.compile(r"([012]?\d)((?::[0-5]\d){0,2}) ?(?:([ap])\.? ?m\.?)?", re.IGNORECASE)
_PIECE = re.compile(
    r"(?<![\d.,])[1-9]\d{0,2}(?:,\d{3})+(?!\d|,\d)|\\begin|\\end|\\[lr]angle|\\[,;]|[(\[{}\]),;]"
)
_NAMED = re.compile(r"(\\?[A-Za-z]+(?:_\w|_\{[^{}]*\})?(?:\([a-z]\))?)\s*(?:=|\\in\b)\s*([^=]+)")
# Sides that may differ as numbers: they have units, or belong to several statements.
_NOT_A_CHAIN = re.compile(
    rf"{_TEXT}|[%°,;:<>!]|\\(?:circ|p?mod|begin|sum|prod|[lg]eq?|neq?|implies|[Rr]ightarrow)(?![a-z])"
)
_IN_A_BASE = re.compile(r"-?\d[\dA-F.]*_\{?(\d+)\}?")
_DECIMAL_COMMA = re.compile(r"-?\d+(?:,|\{,\})\d{1,2}")
_DEPTH = dict.fromkeys((*"([{", r"\begin", r"\langle"), 1) | dict.fromkeys((*")]}", r"\end", r"\rangle"), -1)
_ROUNDING = sympy.Rational(1, 10**5)
"""The relative error allowed to a decimal. math-verify has its own, absolute, limit of six places."""


@functools.lru_cache(maxsize=256)
def readable(reference: str) -> bool:
    """Whether a task's answer is something that a reply could be compared with."""
    if "dots" in reference or all(_clock(item) or _number(item) for item in _items(_tidy(reference))):
        return True
    found = math_verify.parse(
        rf"\boxed{{{reference}}}", _EXTRACTION, parsing_timeout=None, raise_on_error=True
    )
    # Text alone is what math-verify falls back on when it could not parse.
    return any(not isinstance(item, str) and not _undefined(item) for item in found)


def equal(reference: str, found: str, *, ratios: bool = False) -> bool:
    """`ratios` says that "1:20" is not a time. It raises what math-verify raises, and may take very long."""
    reference, found = _tidy(reference), _tidy(found)
    if reference.replace(" ", "") == found.replace(" ", ""):
        return True
    wanted, given = _items(reference), _items(found)
    if len(wanted) == 1 and _number(reference) and _DECIMAL_COMMA.fullmatch(found):
        given = [found.replace("{,}", ",").replace(",", ".")]
    # One side may be a point or an interval, which the other writes without brackets.
    bracketed = any(len(side) == 1 and side[0][:1] in "([" for side in (wanted, given))
    if bracketed and len(wanted) != len(given) and _equal_expressions(reference, found):
        return True
    matches = [[_equal_items(one, other, ratios) for other in given] for one in wanted]
    repeated = len(set(wanted)) < len(wanted)
    if repeated and [sum(row) for row in matches] != [wanted.count(item) for item in wanted]:
        return False
    return all(map(any, matches)) and all(map(any, zip(*matches, strict=True)))


def normal_form(found: str) -> str:
    """One text for the formulas that are equal to this one, by which wrong answers vote together."""
    values = set()
    for item in _items(_tidy(found)):
        item = _without_unit(named[2] if (named := _NAMED.fullmatch(item)) else item)
        if number := _number(_BARE_UNIT.sub("", item)):
            values.add(_value_text(sympy.Rational(number.value)))
        elif _clock(item) or (parsed := _parse(item)) is None:
            values.add(_clock(item) or item.replace(" ", ""))
        else:
            values.add(_value_text(parsed))
    return ", ".join(sorted(values))


def _value_text(value: Any) -> str:
    """Whole numbers in full, and others to six digits. Variables are given values, by their names."""
    if isinstance(value, sympy.MatrixBase):
        return f"{value.shape}[{', '.join(map(_value_text, value))}]"
    if not isinstance(value, sympy.Expr):
        parts = [_value_text(part) for part in getattr(value, "args", ())]
        return f"{type(value).__name__}({', '.join(parts)})" if parts else str(value)
    if value.is_Integer:
        return str(value)
    point = {s: 1 + sympy.Rational(zlib.crc32(s.name.encode()) % 997, 1009) for s in value.free_symbols}
    number = complex(sympy.N(value.subs(point), 30))
    whole = number.real.is_integer() and abs(number.real) < 2**53
    text = f"{number:.6g}" if number.imag else str(int(number.real)) if whole else f"{number.real:.6g}"
    return f"f({', '.join(sorted(map(str, point)))}) = {text}" if point else text


def _tidy(latex: str) -> str:
    for pattern, replacement in _REWRITES:
        latex = pattern.sub(replacement, latex)
    return latex


def _items(latex: str) -> list[str]:
    """The members of a list or set, in which `\\pm` stands for two."""
    if (named := _NAMED.fullmatch(latex)) and named[2].startswith(r"\{"):
        latex = named[2]
    if latex.startswith(r"\{") and latex.endswith(r"\}") and latex.count(r"\{") == 1:
        latex = latex[2:-2]
    depth, start, items = 0, 0, []
    for piece in _PIECE.finditer(latex):
        depth += _DEPTH.get(piece[0], 0)
        if piece[0] in ",;" and depth == 0:
            items.append(latex[start : piece.start()])
            start = piece.end()
    members = []
    for item in (*items, latex[start:]):
        signs = [("+", "-"), ("-", "+")] if r"\pm" in item.replace(r"\pmod", "") else [("+", "-")]
        members += [re.sub(r"\\pm(?!od)", first, item).replace(r"\mp", second) for first, second in signs]
    return [_tidy(member).removeprefix("+") for member in members]


def _equal_items(reference: str, found: str, ratios: bool) -> bool:
    if _contradicts_itself(found):
        return False
    one, other = _NAMED.fullmatch(reference), _NAMED.fullmatch(found)
    if one and (other[1] == one[1] if other else "=" not in found):
        reference, found = one[2], other[2] if other else found
    elif other and "=" not in reference:
        found = other[2]
    if not ratios and (time := _clock(reference)):
        return time in _clock(found, loosely=True).split()
    if (own := _IN_A_BASE.fullmatch(reference)) and (to := _IN_A_BASE.fullmatch(found)) and own[1] != to[1]:
        return False
    if (number := _number(reference)) and (other_number := _number(_BARE_UNIT.sub("", found))):
        return same(number, other_number)
    return _equal_expressions(_without_unit(reference), _without_unit(found))


def _contradicts_itself(latex: str) -> bool:
    """Whether a chain such as x = 4 = 5 has unequal numbers. math-verify reads only its last side."""
    if "=" not in latex or _NOT_A_CHAIN.search(latex):
        return False
    sides = [_parse(side) for side in latex.split("=")]
    values = [side.doit() for side in sides if isinstance(side, sympy.Expr) and not side.free_symbols]
    exact = [value for value in values if not value.has(sympy.Float)]  # a decimal may be rounded
    return any(_differ(one, other) or (one == 0) != (other == 0) for one, other in pairwise(exact))


def _clock(latex: str, *, loosely: bool = False) -> str:
    """A time of day in one spelling, or "". `loosely` adds, after spaces, the spellings that it implies."""
    match = _CLOCK.fullmatch(plain(latex).replace("{:}", ":").replace("~", " ").strip())
    if not match or not (match[2] or match[3]):
        return ""
    hour, minutes, half = int(match[1]), (match[2] + ":00:00")[:6], (match[3] or "").lower()
    if hour > 12:
        hour, half = hour - 12, "p"
    spellings = [f"{hour}{minutes}{half}"]
    if loosely:
        spellings += [f"{hour}{minutes}"] if match[3] else [f"{hour}{minutes}a"] * (match[1][0] == "0")
    return " ".join(spellings)


def _number(latex: str) -> Number | None:
    """Plain numbers are compared exactly, by the rules of `numeric`."""
    bare = plain(_without_unit(latex)).strip().removesuffix("°")
    if not NUMERAL.fullmatch(bare):
        return None
    return next(iter(NumberReader().stated(Statement(Form.BOX, bare)) or ()), None)


def _without_unit(latex: str) -> str:
    unit = _UNIT.search(latex, max(len(latex) - 80, 0))
    return latex[: unit.start()] if unit and not _NOT_A_UNIT.search(unit[0]) else latex


@functools.lru_cache(maxsize=256)
def _parse(latex: str) -> Any:
    found = math_verify.parse(
        rf"\boxed{{{latex}}}", _KEEPING_UNITS, parsing_timeout=None, raise_on_error=True
    )
    return next((item for item in found if not isinstance(item, str)), None)


def _equal_expressions(reference: str, found: str) -> bool:
    if reference.replace(" ", "") == found.replace(" ", ""):
        return bool(found)
    one, other = _parse(reference), _parse(found)
    if one is None or other is None or _undefined(other):
        return False
    verdict = math_verify.verify(one, other, timeout_seconds=None, raise_on_error=True)
    return bool(verdict) and not _differ(one, other)


def _undefined(value: Any) -> bool:
    return bool(value.has(sympy.nan, sympy.zoo))


def _differ(one: Any, other: Any) -> bool:
    """Whether values that math-verify calls equal are seen to differ when they are worked out."""
    if isinstance(one, sympy.MatrixBase) and isinstance(other, sympy.MatrixBase):
        return any(map(_differ, one, other))
    if isinstance(one, sympy.Tuple | sympy.Interval) and isinstance(other, sympy.Tuple | sympy.Interval):
        return any(map(_differ, one.args, other.args))
    if isinstance(one, sympy.Eq) and isinstance(other, sympy.Eq):
        if one.lhs == other.lhs and one.lhs.is_Symbol:
            return _differ(one.rhs, other.rhs)
        if not all(isinstance(side, sympy.Expr) for side in (*one.args, *other.args)):
            return any(map(_differ, one.args, other.args))  # points and sets cannot be subtracted
        # To math-verify, any two equations without a real solution are the same.
        ratio = sympy.simplify((one.lhs - one.rhs) / (other.lhs - other.rhs))
        return bool(ratio.free_symbols) and not sympy.solve(one)
    if isinstance(other, sympy.Eq):
        return _differ(one, other.rhs)
    if not (isinstance(one, sympy.Expr) and isinstance(other, sympy.Expr)):
        return False
    if one.free_symbols != other.free_symbols or any(v.has(sympy.UnevaluatedExpr) for v in (one, other)):
        return False  # the latter is a percentage
    point = {symbol: sympy.Rational(n + 7, 5) for n, symbol in enumerate(sorted(one.free_symbols, key=str))}
    one, other = (value.doit().subs(point) for value in (one, other))
    error: Any = abs(sympy.N((one - other) / one, 30, maxn=2000)) if one != 0 else 0
    allowed = _ROUNDING if one.has(sympy.Float) or other.has(sympy.Float) else sympy.Rational(1, 10**1000)
    return bool(getattr(error, "is_Number", False) and error.is_finite and error > allowed)
