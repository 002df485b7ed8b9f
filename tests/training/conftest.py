import asyncio
from collections import Counter

import pytest

from orchestrator import Orchestrator
from support import number_in, sums


class Model:
    """Right on every second call for a task, unless told otherwise. Tasks in `held` wait for `release`."""

    __name__ = "model"

    def __init__(self, out):
        self.out = out
        self.calls, self.in_flight, self.cancelled = Counter(), 0, 0
        self.held, self.release = set(), asyncio.Event()
        self.answer = lambda number, call: number + call % 2

    async def __call__(self, messages):
        number = number_in(messages)
        self.calls[number] += 1
        call = self.calls[number]
        self.in_flight += 1
        try:
            if number in self.held:
                await self.release.wait()
        except asyncio.CancelledError:
            self.cancelled += 1
            raise
        finally:
            self.in_flight -= 1
        return f"The answer is {self.answer(number, call)}"

    def engine(self, training=None, **job):
        job = {
            "tasks": sums(8),
            "rollouts_per_task": 2,
            "graders": "numeric",
            "training": training or {},
        } | job
        return Orchestrator(out=self.out, policy=self, **job)


@pytest.fixture
def model(out):
    return Model(out)
