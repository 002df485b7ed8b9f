"""Fills in a rubric from a task, in Jinja's sandbox. What the task lacks is an error, never blank text."""

import functools
import re

import jinja2
from jinja2.sandbox import ImmutableSandboxedEnvironment

from orchestrator.errors import Refused
from orchestrator.types import Task

_JINJA = ImmutableSandboxedEnvironment(undefined=jinja2.StrictUndefined, autoescape=False)
# Not after a word, where the braces are LaTeX's: \boxed{answer}.
_SINGLE_BRACES = re.compile(r"(?<![\w{'\"])\{(answer|prompt)\}")


@functools.lru_cache(maxsize=64)
def compile_rubric(rubric: str) -> jinja2.Template:
    if not rubric.strip():
        raise ValueError("say what the judge should look for")
    if found := _SINGLE_BRACES.search(rubric):
        raise ValueError(f"{found[0]} would not be filled in: write {{{{ {found[1]} }}}}")
    try:
        return _JINJA.from_string(rubric)
    except jinja2.TemplateSyntaxError as error:
        advice = "put text that only looks like Jinja between {% raw %} and {% endraw %}"
        raise ValueError(f"line {error.lineno}: {error.message} ({advice})") from None


def render_rubric(rubric: str, task: Task) -> str:
    names = {**task.row, "row": task.row, "prompt": task.prompt, "answer": task.answer}
    try:
        # An empty cell is undefined, or the judge would compare replies with the word "None".
        return compile_rubric(rubric).render({key: item for key, item in names.items() if item is not None})
    except Exception as error:  # a template can call whatever its values offer
        raise Refused(f"the rubric cannot be filled in from it: {error}", kind="bad_rubric") from None
