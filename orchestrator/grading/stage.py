"""Runs a job's graders. If any fails, the rollout has no reward: a sum with a term missing is made up."""

import asyncio
import functools
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any, TypeVar, cast

from msgspec import Struct, structs

from orchestrator.calls.resources import Resources
from orchestrator.calls.retrying import retry
from orchestrator.calls.usage import Usage
from orchestrator.errors import Fault, Refused, RetryLater, StopRun, as_fault
from orchestrator.grading.base import (
    GraderSection,
    GroupGrader,
    InlineGrader,
    ModelGrader,
    ReferenceGrader,
    StagedGrader,
)
from orchestrator.grading.rewards import combine, weigh_metrics
from orchestrator.grading.scores import finite
from orchestrator.recording.broken_limit import broken_limit
from orchestrator.telemetry import activity
from orchestrator.telemetry.stats import Stage
from orchestrator.types import Failure, Outcome, Rollout, Score, Trajectory, score_name

T = TypeVar("T")

ATTEMPTS = 4
"""For a grader that raises `RetryLater`."""


class Verdict(Struct):
    reward: float | None
    scores: dict[str, Score]
    error: Failure | None = None
    turn_rewards: list[float] | None = None

    def apply_to(self, rollout: Rollout) -> None:
        rollout.reward, rollout.scores, rollout.error, rollout.turn_rewards = structs.astuple(self)
        rollout.status = Outcome.SCORED if self.error is None else Outcome.FAILED


class _Entry(Struct):
    name: str
    config: GraderSection
    grader: InlineGrader | StagedGrader
    inline: bool
    stage: Stage


class Grading:
    """Gives each trajectory or group a verdict: a reward from all of its graders, or one grader's failure."""

    def __init__(
        self, configs: Sequence[GraderSection], resources: Resources, environment: object = None
    ) -> None:
        self._configs = configs
        self._resources = resources
        self._environment = environment
        self._telemetry = resources.telemetry
        self._weights = {config.label: config.weight for config in configs}
        self._names_roles = any(config.role for config in configs)
        self._single: list[_Entry] = []
        self._group: list[_Entry] = []
        self.staged = False
        """Whether a trajectory must be stored before `grade` sees it."""
        self.has_group_graders = any(config.grades_groups for config in configs)

    async def start(self) -> None:
        for config in self._configs:
            if config.needs_environment:
                grader: InlineGrader | StagedGrader = config.build_on(self._environment, self._resources)
            else:
                grader = config.build(self._resources)
            stage = self._telemetry.stage("grading", config.label)
            entry = _Entry(config.label, config, grader, isinstance(grader, InlineGrader), stage)
            (self._group if config.grades_groups else self._single).append(entry)
            if not isinstance(grader, InlineGrader):
                await grader.start()
        self.staged = not all(entry.inline for entry in self._single)

    @property
    def with_references(self) -> dict[str, ReferenceGrader]:
        return {own.name: own.grader for own in self._single if isinstance(own.grader, ReferenceGrader)}

    async def aclose(self) -> None:
        graders = [entry.grader for entry in (*self._single, *self._group)]
        await asyncio.gather(*(g.aclose() for g in graders if not isinstance(g, InlineGrader)))

    async def grade(
        self, trajectory: Trajectory, kept: Mapping[str, Score] | None = None, usage: Usage | None = None
    ) -> Verdict:
        """With group graders still to come, the verdict has scores and no reward. A grader whose score
        was `kept` from an earlier round is not asked again. Judges' tokens are added to `usage`.

        Raises `StopRun` if a grader does; the trajectory is then graded when the run resumes.
        """
        scores: dict[str, Score] = dict(kept) if kept else {}
        zero = None if trajectory.state is None else _zero_for_broken_limit(trajectory)
        for entry, name, side in _work(self._single, trajectory):
            if name in scores:
                continue
            if zero is not None:
                scores[name] = zero
                continue
            began = time.monotonic()
            try:
                if entry.inline:
                    score = cast(InlineGrader, entry.grader).score(side)
                elif usage is not None and (model := entry.config.judge_model):
                    ask = functools.partial(cast(ModelGrader, entry.grader).grade, used=usage.of_judge(model))
                    score = await _retried(entry, ask, side)
                else:
                    score = await _retried(entry, cast(StagedGrader, entry.grader).grade, side)
                scores[name] = _checked(score, entry.config, side)
            except BaseException as error:
                return Verdict(None, scores, self._failure(entry, error))
            entry.stage.done(time.monotonic() - began)
        return Verdict(None, scores) if self.has_group_graders else self._total(scores, trajectory)

    async def grade_group(self, members: Sequence[Rollout]) -> list[Verdict]:
        """`members` carry their trajectories, and the scores that `grade` gave them."""
        whole = [cast(Trajectory, member.trajectory) for member in members]
        scores = [dict(member.scores) for member in members]
        for entry, name, first in _work(self._group, whole[0]) if whole else ():
            if all(name in own for own in scores):  # kept from an earlier round
                continue
            trajectories = [own.of(first.role) for own in whole]
            began = time.monotonic()
            try:
                results = await _retried(entry, cast(GroupGrader, entry.grader).grade_group, trajectories)
                if len(results) != len(members):
                    problem = f"it gave {len(results)} scores for {len(members)} rollouts"
                    raise Refused(problem, kind="bad_score")
                results = [_checked(s, entry.config, t) for s, t in zip(results, trajectories, strict=True)]
            except BaseException as error:
                failure = self._failure(entry, error)
                return [Verdict(None, own, failure) for own in scores]
            entry.stage.done(time.monotonic() - began)
            for own, score, trajectory in zip(scores, results, whole, strict=True):
                own[name] = _zero_for_broken_limit(trajectory) or score
        return [self._total(own, trajectory) for own, trajectory in zip(scores, whole, strict=True)]

    def _total(self, scores: dict[str, Score], trajectory: Trajectory) -> Verdict:
        try:
            weights = self._weights
            if trajectory.role is not None or self._names_roles:
                weights = self._total_roles(scores, trajectory)
            reward, turns = combine(scores, weights)
        except Fault as fault:
            return Verdict(None, scores, Failure("grading", fault.kind, str(fault)))
        return Verdict(reward, scores, None, turns)

    def _total_roles(self, scores: dict[str, Score], trajectory: Trajectory) -> dict[str, float]:
        """Adds each other role's reward to `scores`, and returns the weights of the main role's."""
        sides = {trajectory.role: trajectory, **{own.role: own for own in trajectory.others.values()}}
        weights: dict[str | None, dict[str, float]] = {role: {} for role, own in sides.items() if own.trained}
        for entry, name, side in _work([*self._single, *self._group], trajectory):
            weights.setdefault(side.role, {})[name] = entry.config.weight
        if unknown := [own.role for own in self._configs if own.role is not None and own.role not in sides]:
            raise Refused(f"the rollout has no role {unknown[0]!r}", kind="bad_role")
        for role, own in weights.items():
            if not own:
                raise Refused(f"no grader grades the role {role}", kind="bad_role")
            if role != trajectory.role:
                reward, turns = combine(scores, own)
                scores[score_name("", str(role))] = Score(reward, turns=turns or [])
        return weights[trajectory.role]

    def _failure(self, entry: _Entry, error: BaseException) -> Failure:
        entry.stage.error(fault := as_fault(error))
        if isinstance(fault, StopRun):
            raise StopRun(f"the grader {entry.name}: {fault}", kind=fault.kind)
        entry.stage.note("rollout failed", fault)
        return Failure("grading", fault.kind, f"{entry.name}: {self._telemetry.message(fault)}")


def _work(entries: list[_Entry], whole: Trajectory) -> list[tuple[_Entry, str, Trajectory]]:
    """Each grader with each side of the episode that it grades, and the name of that score."""
    work = [(entry, entry.name, whole) for entry in entries if entry.config.role in (None, whole.role)]
    for role, own in whole.others.items():
        asked = (e for e in entries if e.config.role == role or (e.config.role is None and own.trained))
        work += [(entry, score_name(entry.name, role), whole.of(role)) for entry in asked]
    return work


def _zero_for_broken_limit(trajectory: Trajectory) -> Score | None:
    limit = broken_limit(trajectory.state)
    return None if limit is None else Score(0.0, {}, f"the agent broke the sandbox's {limit} limit")


def _checked(score: Score, config: GraderSection, trajectory: Trajectory) -> Score:
    if score.turns and len(score.turns) != len(trajectory.turns):
        message = f"it gave {len(score.turns)} turn rewards for {len(trajectory.turns)} turns"
        raise Refused(message, kind="bad_score")
    if config.metric_weights:
        score = weigh_metrics(score, config.metric_weights)
        finite(score.value, "the weighted sum of the metrics")
    return score


def _retried(entry: _Entry, grade: Callable[[Any], Awaitable[T]], subject: object) -> Awaitable[T]:
    async def try_once(last: bool) -> T:
        entry.stage.in_flight += 1
        try:
            with activity.waiting(entry.stage):
                return await grade(subject)
        except RetryLater as fault:
            if not last:  # that one is counted as the rollout's failure
                entry.stage.error(fault)
            raise
        finally:
            entry.stage.in_flight -= 1

    return retry(try_once, entry.stage, ATTEMPTS)
