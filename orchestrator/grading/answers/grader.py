"""What every answer grader does before it compares: it applies `when_cut_off` and `extract`.

It also removes reasoning and made-up further questions, so that no grader sees them.
"""

import hashlib
from collections.abc import Iterable
from typing import Any, Generic, NamedTuple, TypeVar

from orchestrator.grading.answers.config import AnswerSection
from orchestrator.grading.answers.cut_off import CUT_OFF, opening_answer, why_unread
from orchestrator.grading.answers.pattern import compile_pattern, last_match
from orchestrator.grading.answers.reasoning import UNFINISHED, without_reasoning
from orchestrator.grading.answers.references import quote, wrong
from orchestrator.grading.answers.run_on import without_run_on
from orchestrator.grading.base import InlineGrader, StagedGrader
from orchestrator.types import NO_ANSWER, Score, Task, Trajectory
from orchestrator.util.plugins import Threads

T = TypeVar("T")

# Enough that one slow search does not hold up the rest, and too few to starve the event loop.
_THREADS = 2
_LONGEST_ANSWER = 100


class WrongAnswer(NamedTuple):
    finding: str
    answer: str
    """For `Score.answer`."""


class AnswerGrader(Generic[T]):
    """Scores 1 or 0. A subclass reads the task's answer as values of type `T`, and judges a reply by them."""

    unfinished = f"{NO_ANSWER}: {UNFINISHED}"

    def __init__(self, config: AnswerSection, *, ignore_case: bool = False) -> None:
        self._when_cut_off = config.when_cut_off
        self._extract = compile_pattern(config.extract, ignore_case=ignore_case) if config.extract else None
        self.ignore_case = ignore_case
        self.extracted = self.may_block = self._extract is not None

    def expected(self, answer: Any) -> list[T]:
        """Every acceptable answer. Raises `Refused` if the task's answer is of no use."""
        raise NotImplementedError

    def mistake(self, reply: str, expected: list[T], task: Task) -> WrongAnswer | str | None:
        """What was found in place of an acceptable answer, or None if the reply is right.

        It is plain text if the reply gives no one answer that could be voted for.
        """
        raise NotImplementedError

    def shown(self, expected: list[T]) -> Iterable[str]:
        return (quote(str(answer)) for answer in expected)

    def score(self, trajectory: Trajectory) -> Score:
        expected = self.expected(trajectory.task.answer)
        unread = self._why_unread(trajectory, expected) if trajectory.stop_reason in CUT_OFF else None
        finding = unread or self._finding(_own_answer(trajectory), expected, trajectory.task)
        if finding is None:
            return Score(1.0)
        said, answer = (finding, "") if isinstance(finding, str) else finding
        if not expected:
            return Score(0.0, note=said)
        score = wrong(said, self.shown(expected))
        score.answer = _shortened(answer)
        return score

    def for_event_loop(self) -> InlineGrader | StagedGrader:
        """Our own rules take linear time. A user's pattern may not, so it runs on a thread."""
        return _OnThreads(self) if self.may_block else self

    def _finding(self, reply: str | None, expected: list[T], task: Task) -> WrongAnswer | str | None:
        if reply is None:
            return self.unfinished
        if self._extract and not (reply := (last_match(self._extract, reply) or "").strip()):
            return f"{NO_ANSWER}: `extract` does not match"
        return self.mistake(reply, expected, task)

    def _why_unread(self, trajectory: Trajectory, expected: list[T]) -> str | None:
        def opens_with_its_answer(reply: str) -> bool:
            """Reasoning may open with "Yes," and go on to a guess, which must earn nothing."""
            if (opening := opening_answer(reply, trajectory.task)) is None:
                return False
            if self._finding(opening, expected, trajectory.task) is None:
                return True
            # A reply that is wrong as a whole too is read, so that its note says what it answered.
            return self._finding(_own_answer(trajectory), expected, trajectory.task) is not None

        return why_unread(trajectory, self._when_cut_off, opens_with_its_answer)


def _own_answer(trajectory: Trajectory) -> str | None:
    reply = without_reasoning(trajectory.completion)
    return reply and without_run_on(reply, trajectory.task)


def _shortened(answer: str) -> str:
    """A whole reply may be the answer, and every report would have to read it."""
    if len(answer) <= _LONGEST_ANSWER:
        return answer
    return f"sha256 {hashlib.sha256(answer.encode(errors='replace')).hexdigest()[:16]}"


class _OnThreads(StagedGrader):
    def __init__(self, grader: InlineGrader) -> None:
        self._grader = grader
        self._threads = Threads(_THREADS)

    async def grade(self, trajectory: Trajectory) -> Score:
        score: Score = await self._threads.call(self._grader.score, trajectory)
        return score

    async def aclose(self) -> None:
        self._threads.close()
