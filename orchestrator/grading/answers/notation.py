"""Rewrites LaTeX, Markdown and typography as plain text with the same mathematical meaning.

What has no plain form, such as `\\sqrt`, is left in place so that readers can see it is not just a number.
Give it a bounded stretch of text, not a whole reply.
"""

import re
import unicodedata
from collections.abc import Callable

from orchestrator.util import lazy

UNIT_SYMBOLS = "m|g|s|h|l|L|N|J|V|W|[kcm]m|[km]g|m[lLs]|ft|in|yd|mi|lbs?|oz|hrs?|mins?|secs?|mph|[KMGT]B|kWh?"

_CHARACTERS = str.maketrans(
    dict(zip("−–‐‑⁄∕⋅·’٫٬٪【】〔〕", "----//××'.,%[][]", strict=True))
    | {chr(code): chr(code - 0xFEE0) for code in range(0xFF01, 0xFF5F)}  # the full-width forms of ASCII
    | {"，": ", ", "（": " (", "。": ". ", "।": ". ", "\u3000": " ", "\u200e": "", "\u200f": ""}
    | dict.fromkeys("“”„‘«»「」『』《》", '"')
    | {"—": " — ", "\t": " ", "\r": "", "\u200b": ""}
    | dict.fromkeys("€£¥₹₩¢₽￥", "$")
)
_RAISED = str.maketrans("⁰¹²³⁴⁵⁶⁷⁸⁹⁻", "0123456789-")
_SYMBOLS = {
    "times": "×",
    "cdot": "×",
    "div": "÷",
    "approx": "≈",
    "degree": "°",
    "pm": "±",
    "sim": "~",
} | dict.fromkeys(("left", "right", "displaystyle", "euro", "pounds", "checkmark", "blacksquare"), "")
_SYMBOLS |= dict.fromkeys(("quad", "qquad", "therefore", "Rightarrow", "implies"), " ")
_EMOJI = lazy.pattern("[\u2600-\u27bf\u2b50\ufe0f\U0001f300-\U0001faff]")
_WIDE_GROUPING = lazy.pattern(r"(?<=\d)，(?=\d{3}(?!\d))")
_OTHER_DIGIT = lazy.pattern(r"[^\D0-9]")
_SPACE = r"\\[,;: ]|[\u00a0\u2009\u202f]"
_TERM = r"\s*(?:\{\s*(-?\d[\d,]*(?:\.\d+)?)\s*\}|(\d))"


def _gap(match: re.Match[str]) -> str:
    """A space that keeps a rewritten piece from fusing with a digit before it."""
    return " " if match.string[: match.start()][-1:].isdigit() else ""


def _unwrap(match: re.Match[str]) -> str:
    return (_gap(match) if match[1][:1].isalpha() else "") + match[1]


def _fraction(match: re.Match[str]) -> str:
    return f"{_gap(match)}{match[1] or match[2]}/{match[3] or match[4]}"


def _vulgar(match: re.Match[str]) -> str:
    return _gap(match) + unicodedata.normalize("NFKC", match[0]).replace("⁄", "/")


_WRAPPER = r"\\(?:(?:text|math)(?:bf|it|rm|sf|tt|normal)?|mbox|boldsymbol|bm|underline)\s*\{([^{}]*)\}"
_Rule = tuple[str, str, str | Callable[[re.Match[str]], str]]
# Each rule is: a character that must be present ("" for any), a pattern, and its replacement.
_RULES: list[_Rule] = [
    ("<", r"</?(?![A-Z]>)[A-Za-z_]{1,16}>|<\|\w{1,20}\|>|<<[^<>=]*=[^<>]*>>", ""),
    ("~~", r"~~[^~]*~~", ""),
    ("\\", r"\\\\|\\(?:begin|end)\{\w+\*?\}", "\n"),
    ("<", r"(?<![\w)])<<?(-?[\d.]+)>>?", r"\1"),
    ("'", r"(?<=\d)'(?=\d{3}(?!\d))", ","),
    ("分", r"百分之(\d+(?:\.\d+)?)", r"\1%"),
    ("分", r"(?<!\d)(\d+)分[之の](\d+)", r"\2/\1"),
    ("\\", r"\\!|\\(?=[$%.])", ""),
    ("{", r"\{([,.])\}", r"\1"),
    ("", rf"(?<=\d),?(?:{_SPACE})(?=\d{{3}}(?!\d))", ","),
    ("", rf"{_SPACE}|\\[()\[\]]|&(?==)|(?<=\d)~", " "),
    ("\\", r"\^\{?\\circ\}?", "°"),
    ("\\", r"\\([A-Za-z]+)", lambda match: _SYMBOLS.get(match[1], match[0])),
    ("^", r"\^(?:\{\s*([-+]?\d+)\s*\}|\(([-+]?\d+)\))", r"^\1\2"),
    ("\\", _WRAPPER, _unwrap),
    ("\\", _WRAPPER, _unwrap),  # again, for \textbf{\text{..}}
    ("\\", rf"\\[dtc]?frac{_TERM}{_TERM}", _fraction),
    ("", r"[¼-¾⅐-⅞]", _vulgar),
    ("", r"[⁰¹²³⁴-⁹⁻]+", lambda match: "^" + match[0].translate(_RAISED)),
    ("*", r"(?<=\d)\*\*(?=\d)", "^"),
    ("$", r"(?<=[A-Za-z0-9])\$(?=\d)", " "),
    ("", r"\*\*+|(?<![A-Za-z0-9])_+|_+(?![A-Za-z0-9{])|[$`]", ""),
    ("*", r"(?<![\w)])\*([^\s*](?:[^*\n]*[^\s*])?)\*(?!\w)", r"\1"),
    ("^", rf"(?<![A-Za-z\\])({UNIT_SYMBOLS}|[a-z]{{4,}})\^-?[123](?!\d)", r"\1"),
    ("{", r"\A ?\{(-?[\d.]+)\}", r"\1"),
    ("  ", r"  +", " "),
]
_COMPILED = [(needs, lazy.pattern(pattern), replacement) for needs, pattern, replacement in _RULES]
_DIGITS = lazy.pattern(r"\d++(?:(?:[.,]|\{,\})\d++)*+")
_ODD_COMMA = lazy.pattern(r",(?<=[\d{],)(?:\}?\d(?!\d\d(?!\d))|(?<=0,)(?<!\d0,)\d)")
_POINT_STYLE = lazy.pattern(r"[1-9]\d{0,2},\d{3}")
_COMMA_STYLE = lazy.pattern(r"(?:[1-9]\d{0,2}(?:\.\d{3})+|\d+)(?:,\d+)?")


def plain(text: str) -> str:
    if not text.isascii():
        text = _OTHER_DIGIT.sub(lambda digit: str(int(digit[0])), _EMOJI.sub("", text))
        text = _WIDE_GROUPING.sub(",", text)
    text = text.translate(_CHARACTERS)
    for needs, pattern, replacement in _COMPILED:
        if needs in text:
            text = pattern.sub(replacement, text)
    return text


def with_decimal_points(text: str, decimal_mark: str) -> str:
    """Rewrites numbers with a point for decimals. `decimal_mark` decides only where both readings fit."""
    if decimal_mark == "." and ("," not in text or not _ODD_COMMA.search(text)):
        return text

    def rewrite(match: re.Match[str]) -> str:
        digits = match[0].replace("{,}", ",")
        if not _COMMA_STYLE.fullmatch(digits):
            return match[0]
        if decimal_mark == ".":
            in_pair = text.endswith(("(", "[", "\\{"), 0, match.start())
            if in_pair or "," not in digits or _POINT_STYLE.fullmatch(digits):
                return match[0]
        return digits.replace(".", "").replace(",", ".")

    return _DIGITS.sub(rewrite, text)
