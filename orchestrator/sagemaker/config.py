"""The `sagemaker` section, policy and sink. Reading them needs no botocore."""

import sys
from collections.abc import Callable
from typing import Annotated, Any, ClassVar, Literal
from urllib.parse import urlsplit

from pydantic import AfterValidator, Field, field_validator

from orchestrator.calls.resources import Resources
from orchestrator.feedback.base import Sink, SinkSection
from orchestrator.policies.base import Policy, PolicySection
from orchestrator.policies.config import ExtraBody, Sampling
from orchestrator.sagemaker.ticket import ROW_COLUMNS, BadTicket, read_ticket
from orchestrator.sections.base import Count, OneOrMany, PluginSection, Section, Url, bad_keys
from orchestrator.types import Task
from orchestrator.util.secrets import Secrets


def _endpoint(url: str) -> str:
    parts = urlsplit(url)
    if parts.scheme not in ("http", "https") or parts.query or parts.fragment or "*" in url:
        raise ValueError("write one whole endpoint, such as https://job-runtime.sagemaker.us-west-2.api.aws")
    return url


AllowedEndpoints = Annotated[list[Annotated[Url, AfterValidator(_endpoint)]], Field(min_length=1), OneOrMany]


class SageMakerConfig(Section):
    allowed_endpoints: AllowedEndpoints | None = None


class SageMakerPlugin(PluginSection, SageMakerConfig):
    """What the policy and the sink share: a task is one trajectory, with one episode and one reward."""

    def check_job(self, job: Any, *, swept: bool) -> None:
        if job.rollouts_per_task > 1:
            raise bad_keys({"rollouts_per_task": "with SageMaker it must be 1: a task is one trajectory"})
        if job.member_tries > 1 and self is job.policy:
            problem = "with SageMaker it cannot be retry: the failed turns would share the reward. Remove it."
            raise bad_keys({"on_group_failure": problem})
        if swept:
            raise ValueError(
                "a SageMaker trajectory can be played by only one variant. Remove `sweep` and `variants`."
            )

    def new_task_check(self) -> Callable[[Task], str | None]:
        seen: set[tuple[str, str]] = set()

        def check(task: Task) -> str | None:
            row = task.row
            if isinstance(self, SinkSection):
                row = {column: row[column] for column in ROW_COLUMNS if column in row}
            try:
                ticket = read_ticket(task.context or row, self.allowed_endpoints)
            except BadTicket as problem:
                return f"SageMaker cannot take this task: {problem}"
            if (trajectory := (sys.intern(ticket.job_arn), ticket.trajectory_id)) in seen:
                return f"an earlier row has the trajectory id {trajectory[1]!r}, which takes only one reward"
            seen.add(trajectory)
            return None

        return check


class SageMakerPolicyConfig(SageMakerPlugin, PolicySection):
    type: Literal["sagemaker"]
    sampling: Sampling = Field(default_factory=dict)
    extra_body: ExtraBody = Field(default_factory=dict)
    stream: bool = False
    # A probe would count as a turn, so tries alone have to outlast an outage. These take about five minutes.
    max_attempts: Count = 20

    operational = PolicySection.operational | {"allowed_endpoints", "stream"}
    # The service has recorded the turns of a broken episode, and would give them its replay's reward.
    job_defaults: ClassVar = (("rollout_attempts", 1),)
    plays_once: ClassVar[bool] = True

    @field_validator("sampling", "extra_body", mode="before")
    @classmethod
    def _no_model(cls, body: Any) -> Any:
        if isinstance(body, dict) and "model" in body:
            raise bad_keys({"model": "the trainer chooses the model"})
        return body

    def build(self, resources: Resources) -> Policy:
        from orchestrator.sagemaker.policy import SageMakerPolicy

        return SageMakerPolicy(self, resources.secrets)


class SageMakerSinkConfig(SageMakerPlugin, SinkSection):
    type: Literal["sagemaker"]

    _knows_the_turns: bool = True

    def check_job(self, job: Any, *, swept: bool) -> None:
        super().check_job(job, swept=swept)
        self._knows_the_turns = not job.environment.brings_its_agent

    @property
    def sends_turn_rewards(self) -> bool:
        """SageMaker takes each of an agent's calls for a turn, and graders see only the main line's."""
        return self._knows_the_turns

    @property
    def row_columns(self) -> tuple[str, ...]:
        return ROW_COLUMNS

    def build(self, secrets: Secrets) -> Sink:
        from orchestrator.sagemaker.sink import SageMakerSink

        return SageMakerSink(self, secrets)
