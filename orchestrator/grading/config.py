"""The `graders` section."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from orchestrator import plugins
from orchestrator.config.base import Count, Positive, Target, bad_keys
from orchestrator.config.choice import by_type
from orchestrator.grading.answers.config import (
    ChoiceConfig,
    ContainsConfig,
    ExactConfig,
    NumericConfig,
    RegexConfig,
)
from orchestrator.grading.base import GraderSection, InlineGrader, Resources, StagedGrader
from orchestrator.grading.environment import EnvironmentReward


class EnvironmentRewardConfig(GraderSection):
    type: Literal["environment"]

    def build(self, resources: Resources) -> InlineGrader:
        return EnvironmentReward()


class PooledSection(GraderSection):
    """A grader that runs in a pool of processes."""

    timeout_s: Positive = 60
    workers: Count | None = None
    memory_mb: Count = 4096

    operational = GraderSection.operational | {"timeout_s", "workers", "memory_mb"}


class PythonGraderConfig(PooledSection):
    type: Literal["python"]
    target: Target
    args: dict[str, Any] = Field(default_factory=dict)
    isolation: Literal["process", "none"] | None = None
    group: bool = False

    operational = PooledSection.operational | {"isolation"}

    @model_validator(mode="after")
    def _can_be_isolated(self) -> Self:
        if self.isolation == "process" and not self.importable:
            raise bad_keys({"isolation": "a process must import the grader: give target as file.py:name"})
        return self

    @property
    def importable(self) -> bool:
        """Whether another process can find the target."""
        return isinstance(self.target, str) and not self.target.startswith("__main__:")

    @property
    def label(self) -> str:
        return self.name or plugins.name_of(self.target)

    @property
    def grades_groups(self) -> bool:
        return self.group

    def build(self, resources: Resources) -> StagedGrader:
        from orchestrator.grading.python import PythonGrader

        return PythonGrader(self, resources)


_Choices = (
    ExactConfig
    | ContainsConfig
    | RegexConfig
    | NumericConfig
    | ChoiceConfig
    | EnvironmentRewardConfig
    | PythonGraderConfig
)
GraderConfig = Annotated[_Choices, Field(discriminator="type"), by_type("graders", _Choices)]
