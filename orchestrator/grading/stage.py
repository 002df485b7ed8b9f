"""Runs every grader on a trajectory. The reward is the sum of weight times score.

If any grader fails, the rollout has no reward: a sum with a term missing would be a made-up number.
"""

import asyncio
import math
import random
import time
import typing
from collections.abc import Sequence
from typing import NamedTuple

from orchestrator.errors import Fault, RetryLater, StopRun, as_fault
from orchestrator.grading.base import GraderSection, InlineGrader, Resources, StagedGrader
from orchestrator.scheduling.limits import backoff
from orchestrator.telemetry.stats import Stage
from orchestrator.types import Failure, Outcome, Rollout, Score, Trajectory

ATTEMPTS = 4
"""For a grader that raises `RetryLater`."""


class Verdict(NamedTuple):
    reward: float | None
    scores: dict[str, Score]
    error: Failure | None = None

    def apply_to(self, rollout: Rollout) -> None:
        rollout.reward, rollout.scores, rollout.error = self
        rollout.status = Outcome.SCORED if self.error is None else Outcome.FAILED


class _Entry(NamedTuple):
    name: str
    weight: float
    grader: InlineGrader | StagedGrader
    inline: bool
    stage: Stage


class Grading:
    def __init__(self, configs: Sequence[GraderSection], resources: Resources) -> None:
        self._configs = configs
        self._resources = resources
        self._telemetry = resources.telemetry
        self._entries: list[_Entry] = []
        self.staged = False
        """Whether a trajectory must be stored before `grade` sees it."""

    async def start(self) -> None:
        for config in self._configs:
            grader = config.build(self._resources)
            inline = isinstance(grader, InlineGrader)
            stage = self._telemetry.stage("grading", config.label)
            self._entries.append(_Entry(config.label, config.weight, grader, inline, stage))
            if not isinstance(grader, InlineGrader):
                self.staged = True
                await grader.start()

    async def aclose(self) -> None:
        for entry in self._entries:
            if not isinstance(entry.grader, InlineGrader):
                await entry.grader.aclose()

    async def grade(self, trajectory: Trajectory) -> Verdict:
        """Raises `StopRun` if a grader does; the trajectory is then graded when the run resumes."""
        scores: dict[str, Score] = {}
        reward = 0.0
        for entry in self._entries:
            began = time.monotonic()
            try:
                if entry.inline:
                    score = typing.cast(InlineGrader, entry.grader).score(trajectory)
                else:
                    score = await self._staged(entry, trajectory)
            except BaseException as error:
                entry.stage.error(fault := as_fault(error))
                if isinstance(fault, StopRun):
                    raise
                return self._failed(entry, fault, scores)
            entry.stage.done(time.monotonic() - began)
            scores[entry.name] = score
            reward += entry.weight * score.value
            if not math.isfinite(reward):
                return self._failed(entry, Fault("the weighted sum overflows", kind="bad_score"), scores)
        return Verdict(reward, scores)

    async def _staged(self, entry: _Entry, trajectory: Trajectory) -> Score:
        stage, failures = entry.stage, 0
        while True:
            stage.in_flight += 1
            try:
                return await typing.cast(StagedGrader, entry.grader).grade(trajectory)
            except RetryLater as fault:
                if (failures := failures + 1) == ATTEMPTS:
                    raise
                stage.error(fault)
                stage.retry(fault)
                wait = max(backoff(failures, random.random), fault.after_s or 0)
            finally:
                stage.in_flight -= 1
            await asyncio.sleep(wait)

    def _failed(self, entry: _Entry, fault: Fault, scores: dict[str, Score]) -> Verdict:
        entry.stage.note("rollout failed", fault)
        return Verdict(
            None, scores, Failure("grading", fault.kind, f"{entry.name}: {self._telemetry.message(fault)}")
        )
