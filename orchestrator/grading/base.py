"""What the grading stage asks of a grader."""

from collections.abc import Sequence
from typing import Annotated, Any, ClassVar, Protocol, runtime_checkable

from pydantic import Field

from orchestrator.calls.resources import Resources
from orchestrator.calls.usage import TokenCounts
from orchestrator.sections.base import Name, NotBoolean, PluginSection
from orchestrator.types import Score, Task, Trajectory

Weight = Annotated[float, NotBoolean]


@runtime_checkable
class InlineGrader(Protocol):
    """A grader that is pure and quick. It runs before the trajectory is stored, which saves a write.

    Raise `Refused` when there is no verdict to give. A wrong or missing answer is a score of 0.
    """

    def score(self, trajectory: Trajectory) -> Score: ...


class StagedGrader(Protocol):
    """A grader that may crash, hang or call a service. It runs only after the trajectory is stored."""

    async def start(self) -> None:
        """By default there is nothing to start."""
        return

    async def grade(self, trajectory: Trajectory) -> Score:
        """Applies its own deadline."""

    async def aclose(self) -> None: ...


class GroupGrader(StagedGrader, Protocol):
    """What `build` returns for a section that `grades_groups`. One trajectory is a group of one."""

    async def grade_group(self, trajectories: Sequence[Trajectory]) -> list[Score]:
        """The rollouts of one task. The caller checks that as many scores come back."""

    async def grade(self, trajectory: Trajectory) -> Score:
        (score,) = await self.grade_group([trajectory])
        return score


class ModelGrader(StagedGrader, Protocol):
    """What `build` returns for a section that has a `judge_model`."""

    async def grade(self, trajectory: Trajectory, used: TokenCounts | None = None) -> Score:
        """Adds the tokens of every call to `used`, whether or not a score comes of it."""


@runtime_checkable
class ReferenceGrader(Protocol):
    """A grader whose tasks may come with a solution, which `rollout check` tries."""

    async def grade_reference(self, task: Task) -> Score | None:
        """None if the task has no solution."""


class GraderSection(PluginSection):
    """What the settings of every grader have, and what the engine may ask of them."""

    name: Name | None = None
    role: Name | None = None
    """Default: each trained role, on its own side of the episode."""
    weight: Weight = 1.0
    metric_weights: Annotated[dict[str, Weight], Field(min_length=1)] | None = None

    needs_environment: ClassVar[bool] = False
    """Whether it calls the job's environment. If so, `build_on` is called in place of `build`."""
    is_environments_verdict: ClassVar[bool] = False
    """Whether the score is the environment's own, which is meant for an episode played to its end."""

    @property
    def label(self) -> str:
        return self.name or str(self.type)

    @property
    def grades_groups(self) -> bool:
        return False

    @property
    def answer_columns(self) -> list[str]:
        """The columns that would give the answer away, besides the task's own. No command is given them."""
        return []

    @property
    def judge_model(self) -> str | None:
        """The name in `prices` of the model that it calls."""
        return None

    def build(self, resources: Resources) -> InlineGrader | StagedGrader:
        """Called on the event loop."""
        raise NotImplementedError

    def build_on(self, environment: Any, resources: Resources) -> StagedGrader:
        raise NotImplementedError
