"""The tasks, and how the stand-in model does on them.

Task n asks for n + 17, and each later turn adds 1. So a contender that drops a turn, or part of the history,
gets the wrong reward.
"""

import re

FOLLOW_UP = "Now add 1."
QUESTION = re.compile(rb"What is (\d+) \+ 17\?")


def question(task: int) -> str:
    return f"What is {task} + 17?"


def right_answer(task: int, turns: int) -> int:
    return task + 17 + turns - 1


def expected_reward(task: int) -> float:
    return 0.0 if task % 4 == 0 else 1.0


def model_answer(task: int, turns: int) -> int:
    return right_answer(task, turns) + (0 if expected_reward(task) else 5)
