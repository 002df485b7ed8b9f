"""Turns a task's answer into the texts that count as right. There is at least one, and none is blank."""

from collections.abc import Iterable
from decimal import Decimal
from typing import Any

from orchestrator.errors import Refused
from orchestrator.types import Score


def expected_texts(answer: Any) -> list[str]:
    """Raises `Refused`, with a sentence about the task, when there is nothing to compare with."""
    if isinstance(answer, str) and (text := answer.strip()):
        return [text]
    items = answer if isinstance(answer, list | tuple) else [answer]
    if texts := [text for item in items for text in _spellings(item) if text]:
        return list(dict.fromkeys(texts))
    raise unusable("it has no answer; set tasks.answer to the column that holds it")


def _spellings(item: Any) -> list[str]:
    if item is None:
        return []
    if isinstance(item, str):
        return [item.strip()]
    if isinstance(item, bool):
        return [str(item).lower(), str(item), str(item).upper()]
    if isinstance(item, int):
        return [str(Decimal(item))]  # str(int) raises above 4,300 digits
    if isinstance(item, float | Decimal):
        number = Decimal(str(item))
        if not number.is_finite():  # NaN is how data frames write an empty cell
            return []
        if number == number.to_integral_value():
            return [f"{number.to_integral_value():f}", str(item)]
        # Fifteen digits drop the noise of binary arithmetic, as in 0.30000000000000004.
        return [str(item), f"{number:f}", *([f"{item:.15g}"] if isinstance(item, float) else [])]
    raise unusable(
        f"its answer holds a {type(item).__name__}; it must be text, a number, a boolean or a list of these"
    )


def unusable(sentence: str) -> Refused:
    return Refused(sentence, kind="bad_answer")


def quote(text: str) -> str:
    """Short and printable, whatever the text holds."""
    return repr(text if len(text) <= 60 else f"{text[:28]}...{text[-28:]}")


def wrong(finding: str, expected: Iterable[str]) -> Score:
    """A zero that says what was found and what was wanted."""
    first, *others = expected
    return Score(0.0, note=f"{finding}, expected {first}" + (f" or {len(others)} more" if others else ""))
