"""Scores a reply with reasoning-gym's own scorer, in a grader's process.

The scorer gets only the stated answer, since it gives part credit to any text that contains the right one.
Several scorers run the answer as Python, so those get only plain values and plain formulas.
"""

import ast
import functools
import inspect
import re
import sys
from typing import Any

from orchestrator.errors import Refused
from orchestrator.grading.answers.cut_off import opening_answer, why_unread
from orchestrator.grading.answers.pattern import compile_pattern, last_match
from orchestrator.grading.answers.reasoning import UNFINISHED, without_reasoning
from orchestrator.grading.answers.references import quote
from orchestrator.tasks.catalogues.reasoning_gym import RECIPE, create, entry_at
from orchestrator.types import NO_ANSWER, Score, Trajectory
from orchestrator.util import codec

_FUNCTIONS = "a?(?:sin|cos|tan|cot|sec|csc)h?|exp|log|ln|sqrt|pi|Abs|abs"
_FORMULA = re.compile(rf"(?:[\s0-9+\-*/^()]|\.(?![A-Za-z])|(?:{_FUNCTIONS}|[A-Za-z])(?![A-Za-z]))*+")
# Python would work on 9**9**9 for hours, and a timeout would leave that wrong answer without a score.
_HUGE_POWER = re.compile(r"\*\*[\s(+-]*+(?:\d{4}|[\d.]++\s*+\*\*)")
# Its scorer compares bool("True") with bool("False"), and so finds every answer right.
_COMPARED_AS_TEXT = {"game_of_life_halting"}


class Scorer:
    """Gives what the library's scorer gives, or 0 if the reply states no answer."""

    def __init__(self, extract: str | None, when_cut_off: str, part_credit: bool) -> None:
        self._extract = compile_pattern(extract, ignore_case=False) if extract else None
        self._when_cut_off = when_cut_off
        self._part_credit = part_credit
        _puzzles(b'{"name": "leg_counting", "args": {}, "seed": 0, "size": 1}')  # the import takes seconds

    def __call__(self, trajectory: Trajectory) -> Score:
        def opens_with_its_answer(reply: str) -> bool:
            opening = opening_answer(reply, trajectory.task)
            return opening is not None and self._stated(opening) == self._stated(reply)

        if unread := why_unread(trajectory, self._when_cut_off, opens_with_its_answer):
            return _scored(0, unread)
        if (reply := without_reasoning(trajectory.completion)) is None:
            return _scored(0, f"{NO_ANSWER}: {UNFINISHED}")
        if not (answer := self._stated(reply).strip()):
            where = "`extract` does not match" if self._extract else "nothing is between <answer> tags"
            return _scored(0, f"{NO_ANSWER}: {where}")
        value = _library_score(answer, trajectory.task.row)
        if value >= 1:
            return _scored(value, None, None)
        return _scored(value if self._part_credit else 0, f"read {quote(answer)}", answer[:200])

    def _stated(self, reply: str) -> str:
        if self._extract:
            return last_match(self._extract, reply) or ""
        _, opened, answer = reply.rpartition("</answer>")[0].rpartition("<answer>")
        return answer if opened else ""


def _scored(value: float, note: str | None, answer: str | None = "") -> Score:
    return Score(float(value), {"solved": float(value >= 1)}, note, answer=answer)


def _library_score(answer: str, row: dict[str, Any]) -> float:
    recipe = row[RECIPE]
    if recipe["name"] in _COMPARED_AS_TEXT:
        return answer.casefold() == str(row["answer"]).casefold()
    puzzles, reads_formulas = _puzzles(codec.dumps({k: recipe[k] for k in ("name", "args", "seed", "size")}))
    if reads_formulas and (not _FORMULA.fullmatch(answer) or _HUGE_POWER.search(answer)):
        return 0
    entry = {key: row[key] for key in ("question", "answer", "metadata")}
    if not recipe["exact"]:
        entry = entry_at(puzzles, recipe["seed"], recipe["index"])
        if entry["question"] != row["question"]:
            raise Refused(
                "reasoning-gym now makes another puzzle from this seed. Install the version that made it.",
                kind="grader_error",
            )
    try:
        return float(puzzles.score_answer(answer, entry))
    except (MemoryError, ImportError, OSError):  # these are about the machine
        raise
    except Exception:
        # The answer is to blame only if the scorer works on the right one.
        if entry["answer"] is None or puzzles.score_answer(entry["answer"], entry) < 1:
            raise
        return 0


@functools.lru_cache(maxsize=128)
def _puzzles(recipe: bytes) -> tuple[Any, bool]:
    """The generator, and whether its scorer hands the answer to SymPy, which evaluates it."""
    puzzles = create(**codec.loads(recipe))
    source = inspect.getsource(puzzles.score_answer)
    if re.search(r"\beval\(", source):
        vars(sys.modules[puzzles.score_answer.__module__])["eval"] = ast.literal_eval
    return puzzles, bool(re.search(r"\b(parse_expr|sympify)\(", source))
