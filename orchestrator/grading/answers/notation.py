"""Rewrites LaTeX, Markdown and typography as plain text with the same mathematical meaning.

What has no plain form, such as `\\sqrt`, is left in place so that readers can see it is not just a number.
Give it a bounded stretch of text, not a whole reply.
"""

import re
import unicodedata
from collections.abc import Callable

UNIT_SYMBOLS = "m|g|s|h|l|L|N|J|V|W|[kcm]m|[km]g|m[lLs]|ft|in|yd|mi|lbs?|oz|hrs?|mins?|secs?|mph|[KMGT]B|kWh?"

_CHARACTERS = str.maketrans(
    dict(zip("−–‐‑－＋⁄∕％．＝⋅·’０１２３４５６７８９", "-----+//%.=××'0123456789", strict=True))
    | {"—": " — ", "\t": " ", "\r": "", "\u200b": ""}
    | dict.fromkeys("€£¥₹₩¢", "$")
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


_WRAPPER = r"\\(?:text(?:bf|it|rm|normal)?|math(?:bf|rm|it|sf)|mbox|boldsymbol|bm|underline)\s*\{([^{}]*)\}"
_Rule = tuple[str, str, str | Callable[[re.Match[str]], str]]
# Each rule is: a character that must be present ("" for any), a pattern, and its replacement.
_RULES: list[_Rule] = [
    ("<", r"</?[A-Za-z_]{1,16}>|<\|\w{1,20}\|>|<<[^<>]*>>", ""),
    ("\\", r"\\\\|\\(?:begin|end)\{\w+\*?\}", "\n"),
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
    ("  ", r"  +", " "),
]
_COMPILED = [(needs, re.compile(pattern), replacement) for needs, pattern, replacement in _RULES]


def plain(text: str) -> str:
    text = text.translate(_CHARACTERS)
    for needs, pattern, replacement in _COMPILED:
        if needs in text:
            text = pattern.sub(replacement, text)
    return text
