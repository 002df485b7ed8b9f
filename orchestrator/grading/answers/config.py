"""Settings of the answer graders. A task that passes `check_task` is never refused at grading time."""

import functools
from collections.abc import Callable
from typing import Annotated, Any, ClassVar, Literal

from pydantic import AfterValidator, Field

from orchestrator.calls.resources import Resources
from orchestrator.errors import Refused
from orchestrator.grading.base import GraderSection, InlineGrader, StagedGrader
from orchestrator.sections.base import NotBoolean, Positive
from orchestrator.types import Task


def _problem(read: Callable[..., object], task: Task, *settings: Any) -> str | None:
    try:
        read(task.answer, *settings)
    except Refused as refusal:
        return str(refusal)
    return None


@functools.cache  # an import statement for every task would cost more than the check
def _numeric_reader() -> Callable[..., object]:
    from orchestrator.grading.answers.numeric import expected_numbers

    return expected_numbers


def _pattern(value: str) -> str:
    from orchestrator.grading.answers.pattern import compile_pattern

    compile_pattern(value, ignore_case=False)
    return value


_Pattern = Annotated[str, Field(min_length=1), AfterValidator(_pattern)]


class AnswerSection(GraderSection):
    """The settings that every answer grader has."""

    extract: _Pattern | None = None
    """A pattern whose last match holds the answer."""
    when_cut_off: Literal["auto", "grade", "zero"] = "auto"

    rules_version: ClassVar[int] = 4
    """Raise it when the same reply may get another score, so that a resumed run does not mix the two."""


class TextSection(AnswerSection):
    ignore_case: bool = False

    def check_task(self, task: Task) -> str | None:
        if type(task.answer) is str and task.answer.strip():
            return None  # the usual answer, for which the import would cost more than the check
        from orchestrator.grading.answers.references import expected_texts

        return _problem(expected_texts, task)


class ExactConfig(TextSection):
    """The whole reply, or the whole of its stated answer, is the answer."""

    type: Literal["exact"]

    def build(self, resources: Resources) -> InlineGrader | StagedGrader:
        from orchestrator.grading.answers.text import ExactGrader

        return ExactGrader(self).for_event_loop()


class ContainsConfig(TextSection):
    """The reply holds the answer as whole words."""

    type: Literal["contains"]

    def build(self, resources: Resources) -> InlineGrader | StagedGrader:
        from orchestrator.grading.answers.contains import ContainsGrader

        return ContainsGrader(self).for_event_loop()


class RegexConfig(TextSection):
    """The pattern's capture group is the answer; without a group, the pattern matches."""

    type: Literal["regex"]
    pattern: _Pattern
    timeout_s: Positive = 5.0

    operational: ClassVar[frozenset[str]] = GraderSection.operational | {"timeout_s"}

    def check_task(self, task: Task) -> str | None:
        from orchestrator.grading.answers.pattern import compile_pattern

        compares = compile_pattern(self.pattern, ignore_case=self.ignore_case).groups
        return super().check_task(task) if compares else None

    def build(self, resources: Resources) -> InlineGrader | StagedGrader:
        from orchestrator.grading.answers.text import RegexGrader

        return RegexGrader(self).for_event_loop()


class NumericConfig(AnswerSection):
    """The reply's final number is the answer's."""

    type: Literal["numeric"]
    tolerance: Annotated[float, Field(ge=0), NotBoolean] = 0.0
    """The largest absolute difference that still counts as right."""
    decimal_mark: Literal[".", ","] = "."

    def check_task(self, task: Task) -> str | None:
        answer = task.answer
        is_digits = type(answer) is str and len(answer) < 18 and answer.isascii() and answer.isdigit()
        if is_digits or (type(answer) is int and 0 <= answer < 10**17):
            return None  # the usual answer, which need not be read
        return _problem(_numeric_reader(), task, self.decimal_mark)

    def build(self, resources: Resources) -> InlineGrader | StagedGrader:
        from orchestrator.grading.answers.numeric import NumericGrader

        return NumericGrader(self).for_event_loop()


class ChoiceConfig(AnswerSection):
    """The one letter that the reply chooses is the answer's."""

    type: Literal["choice"]

    def check_task(self, task: Task) -> str | None:
        from orchestrator.grading.answers.choice import expected_letters

        return _problem(expected_letters, task)

    def build(self, resources: Resources) -> InlineGrader | StagedGrader:
        from orchestrator.grading.answers.choice import ChoiceGrader

        return ChoiceGrader(self).for_event_loop()
