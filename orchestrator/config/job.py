"""A whole job."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, ValidationInfo, field_validator, model_validator

from orchestrator.config.base import Count, NotBoolean, OneOrMany, Positive, Section, bad_keys
from orchestrator.environments.config import ChatConfig, EnvironmentConfig
from orchestrator.feedback.config import SinkConfig
from orchestrator.grading.config import EnvironmentRewardConfig, GraderConfig
from orchestrator.policies.config import PolicyConfig
from orchestrator.tasks.config import TasksConfig
from orchestrator.telemetry.config import MetricsConfig

GROUP_MEMBER_TRIES = 3
MAX_CONCURRENCY = 100_000
MAX_ROLLOUTS_PER_TASK = 100_000


def _tasks(value: Any) -> Any:
    if isinstance(value, dict | TasksConfig):
        return value
    return {"path": value} if isinstance(value, str) or hasattr(value, "__fspath__") else {"rows": value}


class ExecutorConfig(Section):
    type: Literal["local"] = "local"


class JobConfig(Section):
    tasks: Annotated[TasksConfig, BeforeValidator(_tasks)]
    policy: PolicyConfig
    environment: EnvironmentConfig = Field(default_factory=lambda: ChatConfig(type="chat"))
    graders: Annotated[list[GraderConfig], OneOrMany] = Field(default_factory=list)
    feedback: Annotated[list[SinkConfig], OneOrMany] = Field(default_factory=list)

    rollouts_per_task: Annotated[Count, Field(le=MAX_ROLLOUTS_PER_TASK)] = 1
    concurrency: Annotated[Count, Field(le=MAX_CONCURRENCY)] = 32
    max_failure_rate: Annotated[float, Field(ge=0, le=1), NotBoolean] = 0.05
    max_turns: Count = 50
    rollout_timeout_s: Positive = 3600
    rollout_attempts: Count = 3
    on_group_failure: Literal["keep", "retry", "drop"] = "keep"
    grace_s: Annotated[float, Field(ge=0), NotBoolean] = 5
    pass_threshold: Annotated[float, NotBoolean] = 1.0

    executor: ExecutorConfig = Field(default_factory=ExecutorConfig)
    metrics: MetricsConfig | None = None

    @field_validator("graders", "feedback")
    @classmethod
    def _distinct_names(cls, sections: list[Any]) -> list[Any]:
        labels = [section.label for section in sections]
        problems = {
            index: f"the name {label!r} is taken by an earlier entry. Give this one its own `name`."
            for index, label in enumerate(labels)
            if label in labels[:index]
        }
        if problems:
            raise bad_keys(problems)
        return sections

    @model_validator(mode="after")
    def _has_a_reward(self, info: ValidationInfo) -> Self:
        if self.graders and (info.context or {}).get("grading_only"):
            return self  # the rewards of the steps are in the stored trajectories
        if not self.environment.gives_reward and any(g.type == "environment" for g in self.all_graders):
            problem = f"the {self.environment.type} environment gives no reward. Add a grader, such as"
            raise bad_keys({"graders": f"{problem}: graders: [{{type: numeric}}]"})
        return self

    @property
    def all_graders(self) -> list[GraderConfig]:
        return self.graders or [EnvironmentRewardConfig(type="environment")]

    @property
    def member_tries(self) -> int:
        return GROUP_MEMBER_TRIES if self.on_group_failure == "retry" else 1

    def identity(self) -> dict[str, Any]:
        return {
            "policy": self.policy.identity(),
            "environment": self.environment.identity(),
            "max_turns": self.max_turns,
            **self.grading_identity(),
        }

    def grading_identity(self) -> dict[str, Any]:
        """The part of the identity that a regrade may replace."""
        return {
            "graders": {grader.label: grader.identity() for grader in self.all_graders},
            "on_group_failure": self.on_group_failure,
        }
