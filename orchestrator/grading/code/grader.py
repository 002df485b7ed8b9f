"""The `code` grader: runs a reply's code against the task's tests, in a sandbox."""

import re

from orchestrator.calls.resources import Resources
from orchestrator.errors import ConfigError, Fault, plain_text
from orchestrator.grading.answers.cut_off import why_unread
from orchestrator.grading.answers.reasoning import UNFINISHED, has_reasoning_tag, without_reasoning
from orchestrator.grading.base import StagedGrader
from orchestrator.grading.code.config import CodeConfig
from orchestrator.grading.code.harness.main import NOT_COMPILED
from orchestrator.grading.code.harness.tester import BROKEN, PASSED
from orchestrator.grading.code.layouts import read_problem, reference_solutions
from orchestrator.grading.code.problems import Case, Problem, bad_tests
from orchestrator.grading.code.replies import Code, find_code, starts_with_code
from orchestrator.grading.code.runner import HarnessRunner
from orchestrator.sandbox.manager import Sandboxes
from orchestrator.types import NO_ANSWER, Score, Task, Trajectory
from orchestrator.util.plugins import Threads

_REFERENCES_TRIED = 3
_QUICK_TO_READ = 50_000


class CodeGrader(StagedGrader):
    """A score comes only from the verdicts of the harness, which the model's code cannot write."""

    def __init__(self, config: CodeConfig, resources: Resources) -> None:
        self._config = config
        self._sandboxes = Sandboxes(config.sandbox, resources, config.label)
        self._runner = HarnessRunner(config, self._sandboxes)
        self._threads = Threads(1)

    async def start(self) -> None:
        await self._sandboxes.start()
        config = self._config
        try:
            async with self._sandboxes.opened() as sandbox:
                needed = [sandbox.python, *_programs(config.compile), *_programs(config.run)]
                script = 'for name; do command -v "$name" >/dev/null || echo "$name"; done'
                missing = (await sandbox.run(["sh", "-c", script, "sh", *needed], timeout_s=60)).stdout
            if missing:
                raise ConfigError(
                    f"the grader {config.label} needs {missing.decode().split()[0]} in its sandbox. "
                    "Install it, or show its folder with `sandbox.read_only` and give its full path."
                )
            await self._runner.verdicts(Code(["pass"]), Problem([]), [])
        except Fault as fault:
            raise ConfigError(f"the grader {config.label} cannot test code in its sandbox: {fault}") from None

    async def grade(self, trajectory: Trajectory) -> Score:
        reply = trajectory.completion
        if unread := why_unread(trajectory, self._config.when_cut_off, starts_with_code):
            return _zero(unread)
        if (visible := without_reasoning(reply)) is None:
            return _zero(f"{NO_ANSWER}: {UNFINISHED}")
        indent = "" if has_reasoning_tag(reply) else reply[: len(reply) - len(reply.lstrip())]
        return await self._score(indent + visible, trajectory.task)

    async def grade_reference(self, task: Task) -> Score | None:
        score = None
        for solution in reference_solutions(task.row, self._config)[:_REFERENCES_TRIED]:
            if (score := await self._score(solution, task)).value == 1:
                break
        return score

    async def aclose(self) -> None:
        self._threads.close()
        await self._sandboxes.aclose()

    async def _score(self, reply: str, task: Task) -> Score:
        async with self._sandboxes.core():  # also while reading the tests, which can take much memory
            if sum(len(cell) for cell in task.row.values() if isinstance(cell, str)) < _QUICK_TO_READ:
                problem = read_problem(task.row, self._config)
            else:
                problem = await self._threads.call(read_problem, task.row, self._config)
            if (code := find_code(reply, problem, self._config.language)) is None:
                return _zero(f"{NO_ANSWER}: the reply has no code")
            verdicts = await self._runner.verdicts(code, problem, problem.cases)
            # The sandbox's own limits end the harness too, so the later cases need another.
            while self._config.reward == "share" and len(verdicts) < len(problem.cases):
                if verdicts[-1][0] in (NOT_COMPILED, BROKEN):
                    break
                verdicts += await self._runner.verdicts(code, problem, problem.cases[len(verdicts) :])
        return self._total(verdicts, problem.cases, code)

    def _total(self, verdicts: list[list[str]], cases: list[Case], code: Code) -> Score:
        outcomes = [outcome for outcome, _ in verdicts]
        if BROKEN in outcomes:
            raise bad_tests(f"the task's tests cannot be run: {plain_text(verdicts[-1][1])}")
        if (passed := outcomes.count(PASSED)) == len(cases):
            return Score(1.0)
        first = next(index for index, outcome in enumerate(outcomes) if outcome != PASSED)
        note, label = plain_text(verdicts[first][1]), cases[first].label
        if not code.marked and (
            outcomes[first] == NOT_COMPILED or re.search(r"(Syntax|Indentation)Error", note)
        ):
            return _zero(f"{NO_ANSWER}: the reply has no code block, and is not code itself")
        if outcomes[first] == NOT_COMPILED:
            return _zero(f"it does not compile: {note}")
        if len(cases) > 1 or label:
            note = f"case {first + 1} of {len(cases)}{f', {label}' if label else ''}: {note}"
        return Score(passed / len(cases) if self._config.reward == "share" else 0.0, note=note)


def _zero(note: str) -> Score:
    return Score(0.0, note=note)


def _programs(command: str | None) -> list[str]:
    """What each part of a shell command starts, unless the compiler makes it."""
    words = re.findall(r"(?:^|;|&&)\s*(?:exec +)?([\w/][\w/+.-]*)(?=\s|$)", command or "")
    return [word for word in words if "/" not in word or word[0] == "/"]
