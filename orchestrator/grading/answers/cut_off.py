"""Decides whether a reply that was cut off is read, from its own trajectory alone.

A chat template may open the reasoning block in the prompt. A reply that is cut off inside that block has no
tag, and looks like any other. So by default a cut-off reply is read only if it shows that it is an answer.
"""

import re
from collections.abc import Callable

from orchestrator.grading.answers.finder import SENTENCE_END
from orchestrator.grading.answers.reasoning import marks_reasoning
from orchestrator.grading.answers.run_on import without_run_on
from orchestrator.grading.answers.statements import statements
from orchestrator.types import StopReason, Task, Trajectory, text_of

CUT_OFF = (StopReason.LENGTH, StopReason.CONTEXT_OVERFLOW)

_OPENING = 200
# A number that labels a line is the first step of a list, but a letter is an option.
_BARE_ANSWER = re.compile(
    r"\W*+(?:[A-Z][.)\]*]|(?:[A-Z]|\d[\d.,/]*+)\W*?(?:\n|\Z)|(?i:yes|no|true|false)[.,*\n]|\w{1,20}\W*\Z)"
)
_BEFORE_A_STATEMENT = re.compile(r"(?i)\W*+(?:(?:the|my|die|la|a) )?(?:(?:final|correct|right) |最终|正确)?")


def opening_answer(reply: str, task: Task) -> str | None:
    """The first sentence if it is an answer, or all that a base model wrote before a made-up question."""
    if (own := without_run_on(reply, task)) != reply:
        return own
    opening = reply.lstrip()[:_OPENING]
    ends = [own.end for own in statements(opening) if _BEFORE_A_STATEMENT.fullmatch(opening, 0, own.start)]
    if bare := _BARE_ANSWER.match(opening):
        ends.append(bare.end())
    if not ends:
        return None
    sentence = SENTENCE_END.search(opening, min(ends) - 1)
    return opening[: sentence.end()] if sentence else opening


def why_unread(trajectory: Trajectory, when: str, is_answer: Callable[[str], bool]) -> str | None:
    """The note of a score of 0, or None if the reply is to be graded.

    `is_answer` decides for a reply that has no sign of where its reasoning is.
    """
    if trajectory.stop_reason not in CUT_OFF or when == "grade":
        return None
    if when == "zero":
        return "the reply was cut off"
    # A context overflows at the call after a whole reply.
    if trajectory.stop_reason != StopReason.LENGTH or not trajectory.turns:
        return None
    turn = trajectory.turns[-1]
    reply = text_of(trajectory.messages[turn.message])  # not what an agent has made of it
    if turn.reasoning or 0 < turn.reasoning_tokens < turn.completion_tokens or not reply.strip():
        return None
    if marks_reasoning(reply) or is_answer(reply):
        return None
    return "the reply was cut off, and may be only reasoning (`when_cut_off: grade` would read it)"
