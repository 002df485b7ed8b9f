"""A user's function as a grader."""

import asyncio
from typing import Any

from orchestrator import plugins
from orchestrator.errors import Fault
from orchestrator.grading.base import StagedGrader
from orchestrator.grading.config import PythonGraderConfig
from orchestrator.grading.scores import as_score
from orchestrator.types import Score, Trajectory


def build_python_grader(config: PythonGraderConfig) -> StagedGrader:
    return InProcessGrader(config)


class InProcessGrader:
    """Async code runs on the event loop and blocking code on threads. A timeout abandons the thread."""

    def __init__(self, config: PythonGraderConfig) -> None:
        function = plugins.load_callable(config.target, config.args)
        plugins.check_signature(function, plugins.name_of(config.target), "trajectory")
        self._timeout_s = config.timeout_s
        self._threads = plugins.Threads()
        self._call = self._threads.wrap(function)

    async def start(self) -> None:
        pass

    async def grade(self, trajectory: Trajectory) -> Score:
        deadline = asyncio.timeout(self._timeout_s)
        try:
            async with deadline:
                result: Any = await self._call(trajectory)
        except TimeoutError:
            if not deadline.expired():
                raise
            raise Fault(f"no score within timeout_s ({self._timeout_s:g} s)", kind="timeout") from None
        return as_score(result)

    async def aclose(self) -> None:
        self._threads.close()
