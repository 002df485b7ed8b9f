"""Runs every example on the reference page."""

import re
from pathlib import Path

import pytest
import yaml

PAGE = (Path(__file__).parents[3] / "docs/answer-graders.md").read_text(encoding="utf-8")
TABLES = re.findall(r"^\| Grader \| Reply \| Answer \| Score \|\n.*\n((?:\|.*\n)+)", PAGE, re.MULTILINE)
EXAMPLES = [
    [cell.strip().strip("`") for cell in row.split("|")[1:-1]]
    for table in TABLES
    for row in table.splitlines()
]


def test_every_grader_has_examples():
    types = {yaml.safe_load(f"{{type: {grader}}}")["type"] for grader, *_ in EXAMPLES}
    assert types == {"exact", "contains", "regex", "numeric", "choice"}
    assert len(TABLES) == PAGE.count("| Reply")


@pytest.mark.parametrize(("grader", "reply", "answer", "value"), EXAMPLES)
async def test_example(graders, grader, reply, answer, value):
    settings = yaml.safe_load(f"{{type: {grader}}}")
    score = await graders.grade(reply=reply, answer=yaml.safe_load(answer), **settings)
    assert score.value == int(value)


def test_the_config_example_is_valid(graders):
    (block,) = re.findall(r"```yaml\n(.*?)```", PAGE, re.DOTALL)
    configs = [graders.config(**settings) for settings in yaml.safe_load(block)["graders"]]
    assert [config.label for config in configs] == ["numeric", "format"]
