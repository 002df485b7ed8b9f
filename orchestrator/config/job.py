"""A whole job, or one variant of a sweep."""

import re
from collections.abc import Callable
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, ValidationInfo, field_validator, model_validator

from orchestrator.calls.usage import Prices, Rates
from orchestrator.config.executor import LocalConfig
from orchestrator.config.roles import Roles
from orchestrator.config.spending import Budget, Price
from orchestrator.config.training import TrainingConfig
from orchestrator.environments.base import EnvironmentSection
from orchestrator.environments.config import ChatConfig
from orchestrator.feedback.base import SinkSection
from orchestrator.grading.base import GraderSection
from orchestrator.grading.config import EnvironmentRewardConfig
from orchestrator.policies.base import PolicySection
from orchestrator.sections.base import (
    Count,
    NotBoolean,
    OneOrMany,
    PluginSection,
    Positive,
    Section,
    bad_keys,
    suggest,
)
from orchestrator.sections.registry import TYPES, by_type
from orchestrator.tasks.config import NO_TASKS, TasksConfig
from orchestrator.telemetry.config import MetricsConfig
from orchestrator.types import Task

GROUP_MEMBER_TRIES = 3
MAX_CONCURRENCY = 100_000
TaskCheck = Callable[[Task], str | None]

MAX_ROLLOUTS_PER_TASK = 100_000
RUN_WIDE = frozenset(
    {"budget", "concurrency", "executor", "feedback", "grace_s", "max_failure_rate", "metrics", "shard"}
    | {"sweep", "training", "variants", *TYPES["jobs"]}
)
"""Keys that all variants share."""

AnyGrader = Annotated[GraderSection, by_type("graders")]
AnySink = Annotated[SinkSection, by_type("sinks")]


def _tasks(value: Any) -> Any:
    if isinstance(value, dict | TasksConfig):
        return value
    return {"path": value} if isinstance(value, str) or hasattr(value, "__fspath__") else {"rows": value}


def _executor(value: Any) -> Any:
    return "local" if value == {} else value


def _shard(value: Any) -> Any:
    found = re.fullmatch(r"([0-9]{1,6})/([0-9]{1,6})", str(value))
    if not found or not 0 <= int(found[1]) <= int(found[2]) > 0:
        raise ValueError("write it as i/n, such as 2/4")
    # Schedulers number array jobs from 0 or from 1. With n/n as 0/n, both cover every shard once.
    return int(found[1]) % int(found[2]), int(found[2])


class JobConfig(Section):
    """The validated settings of one variant. Each plug-in has checked that it can work with them."""

    tasks: Annotated[TasksConfig, BeforeValidator(_tasks)] = Field(default_factory=TasksConfig)
    policy: Annotated[PolicySection, by_type("policies", default="openai")]
    environment: Annotated[EnvironmentSection, by_type("environments")] = Field(
        default_factory=lambda: ChatConfig(type="chat")
    )
    roles: Roles = Field(default_factory=dict)
    graders: Annotated[list[AnyGrader], OneOrMany] = Field(default_factory=list)
    feedback: Annotated[list[AnySink], OneOrMany] = Field(default_factory=list)

    rollouts_per_task: Annotated[Count, Field(le=MAX_ROLLOUTS_PER_TASK)] = 1
    concurrency: Annotated[Count, Field(le=MAX_CONCURRENCY)] = 32
    max_failure_rate: Annotated[float, Field(ge=0, le=1), NotBoolean] = 0.05
    max_turns: Count = 50
    rollout_timeout_s: Positive = 3600
    rollout_attempts: Count = 3
    on_group_failure: Literal["keep", "retry", "drop"] = "keep"
    grace_s: Annotated[float, Field(ge=0), NotBoolean] = 5
    pass_threshold: Annotated[float, NotBoolean] = 1.0

    precision: Positive | None = None
    prices: dict[str, Price] = Field(default_factory=dict)
    budget: Budget = Field(default_factory=Budget)
    shard: Annotated[tuple[int, int], BeforeValidator(_shard)] | None = None
    sweep: None = None
    variants: None = None
    """These two are expanded before a job is validated, and are here to be suggested for a typo."""

    training: TrainingConfig = Field(default_factory=TrainingConfig)
    executor: Annotated[Section, by_type("executors"), BeforeValidator(_executor)] = Field(
        default_factory=LocalConfig
    )
    metrics: MetricsConfig | None = None

    @classmethod
    def known_keys(cls) -> set[str]:
        return super().known_keys() | TYPES["jobs"].keys()

    def model_post_init(self, context: Any) -> None:
        defaults = self.policy.job_defaults
        self.__dict__.update((key, value) for key, value in defaults if key not in self.model_fields_set)

    @model_validator(mode="after")
    def _suits_its_plugins(self, info: ValidationInfo) -> Self:
        for section in (self.policy, self.environment, *self.graders, *self.feedback):
            section.check_job(self, swept=bool((info.context or {}).get("swept")))
        return self

    @model_validator(mode="after")
    def _roles_fit(self, info: ValidationInfo) -> Self:
        if (info.context or {}).get("grading_only"):
            return self  # the stored trajectories name their roles
        for grader in self.graders:
            if grader.role is not None and grader.role not in self.roles:
                known = suggest(grader.role, self.roles) if self.roles else "The job has no `roles`."
                raise bad_keys({"graders": f"{grader.label}: there is no role {grader.role!r}. {known}"})
        if self.roles and not self.environment.takes_roles:
            raise bad_keys({"roles": f"the {self.environment.type} environment has no roles. Use an agent."})
        if self.roles and (self.policy.is_free or self.policy.learns or self.policy.plays_once):
            raise bad_keys({"roles": f"a policy of the type {self.policy.type} cannot play roles"})
        for role in self.trained_roles:
            if not any(grader.role in (None, role) for grader in self.all_graders):
                raise bad_keys({"graders": f"none grades the role {role!r}. Add one, or set train: false."})
        return self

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

    @model_validator(mode="after")
    def _can_stop(self, info: ValidationInfo) -> Self:
        context = info.context or {}
        unpriced = [model for model in self.judge_models if model not in self.variant_prices.judges]
        if not context.get("grading_only") and self.variant_prices.policy is None:
            unpriced.insert(0, self.policy.model_name)
        if not context.get("grading_only"):
            unpriced += [model for model in self.role_models if model not in self.variant_prices.judges]
        if self.budget.cost and unpriced:
            example = f"prices: {{{unpriced[0]}: {{prompt: 0.5, completion: 1.5}}}}"
            raise bad_keys({"budget": f"a cost budget needs the price of a million tokens, as in {example}"})
        if context.get("grading_only"):
            return self
        if context.get("needs_tasks") and not self.tasks.given:
            raise bad_keys({"tasks": NO_TASKS})
        if self.precision and self.tasks.shuffle is None:
            problem = "stopping early is fair only if the tasks come in random order. Set tasks.shuffle."
            raise bad_keys({"precision": problem})
        if self.precision and self.shard:
            raise bad_keys({"precision": "a shard sees too little of the run to judge its precision"})
        return self

    @property
    def judge_models(self) -> list[str]:
        return [grader.judge_model for grader in self.graders if grader.judge_model]

    @property
    def trained_roles(self) -> list[str]:
        """The first is the main role, whose trajectory and reward are the rollout's."""
        return [name for name, role in self.roles.items() if role.is_trained]

    @property
    def role_policies(self) -> dict[str, PolicySection]:
        """Of the roles that have their own."""
        return {name: role.policy for name, role in self.roles.items() if role.policy}

    @property
    def role_models(self) -> list[str]:
        return [policy.model_name for policy in self.role_policies.values()]

    @property
    def variant_prices(self) -> Prices:
        """Every named model is among the judges, since an earlier round may have been graded by it."""
        named = {model: price.rates for model, price in self.prices.items()}
        default = named.pop("default", None)
        policy = Rates(0, 0) if self.policy.is_free and self.prices else None
        judges = dict.fromkeys(self.judge_models + self.role_models, default) if default else {}
        return Prices(policy or named.get(self.policy.model_name, default), judges | named)

    @property
    def all_graders(self) -> list[GraderSection]:
        return self.graders or [EnvironmentRewardConfig(type="environment")]

    @property
    def own_turn_limit(self) -> bool:
        """Whether the environment says when an episode ends, and `max_turns` only guards against no end."""
        return self.environment.gives_reward and "max_turns" not in self.model_fields_set

    @property
    def unpriced_grader(self) -> str | None:
        """The name of a grader that sums the steps' rewards as they are."""
        sums = (g for g in self.all_graders if isinstance(g, EnvironmentRewardConfig) and not g.priced)
        main = (None, *self.trained_roles[:1])
        return next((grader.label for grader in sums if grader.role in main), None)

    @property
    def chosen_samples(self) -> int | None:
        return self.rollouts_per_task if "rollouts_per_task" in self.model_fields_set else None

    @property
    def member_tries(self) -> int:
        return GROUP_MEMBER_TRIES if self.on_group_failure == "retry" else 1

    @property
    def step_weight(self) -> float:
        """How much the steps' own rewards count towards a rollout's."""
        return sum(g.weight for g in self.all_graders if g.type == "environment" and not g.metric_weights)

    @property
    def learns_from_graders(self) -> bool:
        """Whether the policy trains on a reward that only the graders can give it."""
        return self.policy.learns and (len(self.all_graders) > 1 or self.step_weight != 1)

    def task_checks(self) -> list[TaskCheck]:
        """Each says why a plug-in could do nothing with a task, or the default limit would cut it short."""
        policy, samples, most_turns = self.policy, self.chosen_samples, self.max_turns

        def check_turns(task: Task) -> str | None:
            if len(task.follow_ups) < most_turns:
                return None
            return f"its follow_ups need more than the default of {most_turns} turns. Set max_turns."

        checks: list[TaskCheck] = [] if "max_turns" in self.model_fields_set else [check_turns]
        # The checks that a plug-in inherits find nothing, and a job may have a million tasks.
        if type(policy).check_samples is not PolicySection.check_samples:
            checks.append(lambda task: policy.check_samples(task, samples))
        checks += [part.new_task_check() for part in (policy, self.environment, *self.feedback)]
        return [check for check in checks if getattr(check, "__func__", None) is not PluginSection.check_task]

    def identity(self) -> dict[str, Any]:
        # With its place, since the order gives the seats of a game.
        roles = {
            name: {"place": at, **own.identity()} for at, (name, own) in enumerate(self.roles.items(), 1)
        }
        return {
            "policy": self.policy.identity(),
            **({"roles": roles} if roles else {}),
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
