"""What the grading stage asks of a grader."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Protocol, runtime_checkable

from pydantic import Field

from orchestrator.config.base import Name, NotBoolean, Section
from orchestrator.types import Score, Task, Trajectory

if TYPE_CHECKING:
    from orchestrator.environments.base import Environment
    from orchestrator.scheduling.breaker import Breaker
    from orchestrator.telemetry.stats import Telemetry

Weight = Annotated[float, NotBoolean]


@dataclass
class Resources:
    """What the engine lends a grader."""

    telemetry: "Telemetry"
    concurrency: int
    environment: "Environment | None" = None
    """None under `rollout regrade`, unless a grader `needs_environment`."""
    breakers: list["Breaker"] = field(default_factory=list)
    """A grader with a guard adds its breaker, to be reset when the run is started again."""


@runtime_checkable
class InlineGrader(Protocol):
    """Pure and quick on any input, so it runs before the trajectory is stored and saves a write.

    Raise `Refused` when there is no verdict to give. A wrong or missing answer is a score of 0.
    """

    def score(self, trajectory: Trajectory) -> Score: ...


class StagedGrader(Protocol):
    """May crash, hang or call out, so it sees a trajectory only after that is stored."""

    async def start(self) -> None: ...

    async def grade(self, trajectory: Trajectory) -> Score:
        """Applies its own deadline."""

    async def aclose(self) -> None: ...


class GroupGrader(StagedGrader, Protocol):
    """What `build` returns for a section that `grades_groups`."""

    async def grade_group(self, trajectories: Sequence[Trajectory]) -> list[Score]:
        """The rollouts of one task. The caller checks that as many scores come back."""


class GraderSection(Section):
    type: Any
    name: Name | None = None
    weight: Weight = 1.0
    metric_weights: Annotated[dict[str, Weight], Field(min_length=1)] | None = None

    needs_environment: ClassVar[bool] = False

    @property
    def label(self) -> str:
        return self.name or str(self.type)

    @property
    def grades_groups(self) -> bool:
        return False

    def check_task(self, task: Task) -> str | None:
        """What would keep this grader from grading the task, found before any model call is paid for."""
        return None

    def build(self, resources: Resources) -> InlineGrader | StagedGrader:
        """Called on the event loop."""
        raise NotImplementedError
