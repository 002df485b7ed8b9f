"""The `numeric` grader: 1 if the reply's final number is the answer's, else 0. Never raises on a reply."""

from fractions import Fraction
from typing import Any

from orchestrator.grading.answers.final_number import final_number
from orchestrator.grading.answers.notation import plain
from orchestrator.grading.answers.numerals import NUMERAL, Number, same
from orchestrator.grading.answers.reasoning import UNFINISHED, without_reasoning
from orchestrator.grading.answers.references import expected_texts, quote, unusable, wrong
from orchestrator.grading.answers.statements import WINDOW
from orchestrator.types import Score, Trajectory


class NumericGrader:
    def __init__(self, *, tolerance: float = 0.0) -> None:
        self._tolerance = Fraction(str(tolerance)) or 0  # through text, so that 0.3 is exactly 3/10

    def score(self, trajectory: Trajectory) -> Score:
        expected = expected_numbers(trajectory.task.answer)
        reply = without_reasoning(trajectory.completion)
        if reply is None:
            finding = UNFINISHED
        elif (found := final_number(reply)) is None:
            finding = "read no single number"
        else:
            for number in expected:
                if same(found, number, self._tolerance):
                    return Score(1.0)
            finding = f"read {found.text}"
        return wrong(finding, {number.value: number.text for number in expected}.values())


def expected_numbers(answer: Any) -> list[Number]:
    """Raises `Refused` unless every acceptable answer is a number."""
    if isinstance(answer, str) and answer.isascii() and answer.isdigit() and len(answer) < 18:
        return [Number(int(answer), answer)]
    if isinstance(answer, float) and answer.is_integer():
        answer = expected_texts(answer)[0]  # "18" and "18.0" are one answer
    return [_reference(text) for text in expected_texts(answer)]


def _reference(answer: str) -> Number:
    text = without_reasoning(answer) or ""
    if number := final_number(text, guess=False):
        return number
    # The last number ends a worked solution, but of "10-15" or "2 hours 30 minutes" it is only a piece.
    worked = "=" in text or "\n" in text
    if (worked or len(NUMERAL.findall(plain(text[-WINDOW:]))) == 1) and (number := final_number(text)):
        return number
    raise unusable(f"its answer {quote(answer)} is not a number")
