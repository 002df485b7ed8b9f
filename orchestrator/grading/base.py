"""What the grading stage asks of a grader."""

from typing import Annotated, Any, Protocol, runtime_checkable

from orchestrator.config.base import Name, NotBoolean, Section
from orchestrator.secrets import Secrets
from orchestrator.types import Score, Task, Trajectory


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


class GraderSection(Section):
    type: Any
    name: Name | None = None
    weight: Annotated[float, NotBoolean] = 1.0

    @property
    def label(self) -> str:
        return self.name or str(self.type)

    def check_task(self, task: Task) -> str | None:
        """What would keep this grader from grading the task, found before any model call is paid for."""
        return None

    def build(self, secrets: Secrets) -> InlineGrader | StagedGrader:
        raise NotImplementedError
