"""A judge's question in the user's own words, and its verdict by the user's own pattern."""

import asyncio

import regex

from orchestrator.errors import Fault, Refused
from orchestrator.grading.answers.pattern import TIMEOUT_S, compile_pattern
from orchestrator.grading.answers.references import quote
from orchestrator.grading.judge.config import JudgeConfig
from orchestrator.grading.judge.images import Images
from orchestrator.grading.judge.prompt import on_scale, only, verdict_text
from orchestrator.grading.judge.rubric import render_rubric
from orchestrator.grading.judge.transcript import as_answer, question_of, transcript_of
from orchestrator.types import Message, Reply, Score, Trajectory

_LONGEST_MARK = 100


class OwnQuestion:
    """Sends the prompt as it is written. Every match of the pattern must give the same verdict: otherwise
    one may be a quotation of the graded text, or a thought that the judge went on to drop.

    A verdict that the graded text holds too may be only repeated. The judge is then asked again, with that
    text broken by a space.
    """

    def __init__(self, config: JudgeConfig, trajectory: Trajectory, answers: tuple[str, str] | None) -> None:
        self._config = config
        self._images = Images(shown=config.show_images)
        said = (question_of if answers else transcript_of)(trajectory, self._images)
        names = {"transcript": "\n\n".join(f"{who}: {text}" for who, text in said)}
        if answers:
            names["answer_a"], names["answer_b"] = answers
        else:
            names["completion"] = as_answer(trajectory.completion)
        self._task, self._graded = trajectory.task, names
        self._render()

    def messages(self, complaint: str | None = None) -> list[Message]:
        again = f"\n\nAn earlier reply could not be used: {complaint}." if complaint else ""
        system: list[Message] = [{"role": "system", "content": self._system}] if self._system else []
        return [*system, {"role": "user", "content": self._images.before(self._prompt + again)}]

    async def read(self, reply: Reply) -> Score:
        text = verdict_text(reply)
        stated = await asyncio.to_thread(self._matches, text)  # a user's pattern may be slow
        self._refuse_repeats(stated)
        values = {self._value(words) for _, words in stated}
        return Score(only(values, "it had no verdict in the form that was asked for"), note=text.strip())

    def _render(self) -> None:
        config, names = self._config, self._graded
        self._prompt = render_rubric(config.prompt or "", self._task, "prompt", **names)
        self._system = config.system and render_rubric(config.system, self._task, "system", **names)

    def _refuse_repeats(self, stated: list[tuple[str, str]]) -> None:
        # Without a mark before it, as in "[[A]]", a verdict is an ordinary word that must stay as it is.
        marked = dict.fromkeys(whole for whole, words in stated if not whole.startswith(words.strip()))
        graded, before = self._graded, (self._prompt, self._system)
        for whole in marked:
            graded = {name: text.replace(whole, f"{whole[0]} {whole[1:]}") for name, text in graded.items()}
        if graded != self._graded:
            self._graded = graded
            self._render()
        if (self._prompt, self._system) != before:
            raise Refused("it may have repeated a verdict from the text that it grades", kind="bad_verdict")

    def _matches(self, text: str) -> list[tuple[str, str]]:
        """Each verdict with the mark before it, and alone."""
        pattern = compile_pattern(self._config.verdict or "", ignore_case=False)
        try:
            matches = pattern.finditer(text.strip(), timeout=TIMEOUT_S, concurrent=True)
            return [(_with_mark(match).strip(), match[pattern.groups] or "") for match in matches]
        except TimeoutError:
            problem = f"the pattern took more than {TIMEOUT_S:g} s; simplify `verdict`"
            raise Fault(problem, kind="timeout") from None

    def _value(self, stated: str) -> float:
        if (scores := self._config.scores) is None:
            return on_scale(stated, self._config.scale)
        words = stated.strip()
        for label in sorted(scores, key=lambda label: label != words):
            if label.casefold() == words.casefold():
                return scores[label]
        raise Refused(f"its verdict {quote(words)} was none of {', '.join(scores)}", kind="bad_verdict")


def _with_mark(match: regex.Match[str]) -> str:
    """The least of a match that its pattern needs, up to the verdict's end. `.*` takes in any prose."""
    pattern, text = match.re, match.string
    start, end = match.span(pattern.groups)
    for first in range(start, max(match.start(), start - _LONGEST_MARK), -1):
        again = pattern.match(text[first : match.end()], timeout=TIMEOUT_S, concurrent=True)
        if again and again.span(pattern.groups) == (start - first, end - first):
            return text[first:end]
    return text[match.start() : end] if end >= 0 else ""
