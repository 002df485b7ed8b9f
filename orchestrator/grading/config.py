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


class PythonGraderConfig(GraderSection):
    type: Literal["python"]
    target: Target
    args: dict[str, Any] = Field(default_factory=dict)
    isolation: Literal["process", "none"] | None = None
    timeout_s: Positive = 60
    workers: Count | None = None
    memory_mb: Count = 4096

    operational = frozenset({"isolation", "timeout_s", "workers", "memory_mb"})

    @model_validator(mode="after")
    def _importable(self) -> Self:
        if self.isolation == "process" and not isinstance(self.target, str):
            raise bad_keys({"isolation": "a process must import the grader: give target as file.py:name"})
        return self

    @property
    def label(self) -> str:
        return self.name or plugins.name_of(self.target)

    def build(self, resources: Resources) -> StagedGrader:
        from orchestrator.grading.python import build_python_grader

        return build_python_grader(self)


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
