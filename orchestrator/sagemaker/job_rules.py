"""What SageMaker adds to a job, and what it rules out. `JobConfig` calls these while it is validated."""

from collections.abc import Sequence
from typing import Any

from orchestrator.config.base import bad_keys
from orchestrator.feedback.config import SageMakerSinkConfig, SinkSection
from orchestrator.policies.base import PolicySection
from orchestrator.sagemaker.config import SageMakerConfig
from orchestrator.types import Task


def with_defaults(data: Any) -> Any:
    """A `sagemaker` section, even an empty one, stands for that policy and that sink."""
    if not isinstance(data, dict):
        return data
    policy = data.get("policy") or {}
    if "sagemaker" in data:
        if isinstance(policy, dict) and not policy.keys() & {"type", "target", "base_url"}:
            policy = {**policy, "type": "sagemaker"}
        section = {} if data["sagemaker"] is None else data["sagemaker"]
        data = {"feedback": [], **data, "policy": policy, "sagemaker": section}
    if (policy.get("type") if isinstance(policy, dict) else getattr(policy, "type", policy)) == "sagemaker":
        # The service has recorded the turns of a broken episode, and would give them its replay's reward.
        return {"rollout_attempts": 1, **data}
    return data


def inheriting(section: Any, /, shared: SageMakerConfig | None) -> Any:
    """A policy or a sink, with the settings of the `sagemaker` section if it has none of its own."""
    if shared is not None and section.type == "sagemaker" and section.allowed_endpoints is None:
        return section.model_copy(update=dict(shared))
    return section


def with_sink(sinks: list[Any], /, shared: SageMakerConfig | None) -> list[Any]:
    if shared is not None and not any(sink.type == "sagemaker" for sink in sinks):
        sinks = [*sinks, SageMakerSinkConfig(type="sagemaker")]
    return [inheriting(sink, shared) for sink in sinks]


def check(
    policy: PolicySection,
    sinks: Sequence[SinkSection],
    *,
    rollouts_per_task: int,
    member_tries: int,
    swept: bool,
) -> None:
    """A task is one trajectory, which takes one episode and one reward."""
    used = policy.type == "sagemaker" or any(sink.type == "sagemaker" for sink in sinks)
    if rollouts_per_task > 1 and used:
        raise bad_keys({"rollouts_per_task": "with SageMaker it must be 1: a task is one trajectory"})
    if member_tries > 1 and policy.type == "sagemaker":
        problem = "with SageMaker it cannot be retry: the failed turns would share the reward. Remove it."
        raise bad_keys({"on_group_failure": problem})
    if swept and used:
        raise ValueError(
            "a SageMaker trajectory can be played by only one variant. Remove `sweep` and `variants`."
        )


def check_task(task: Task, parts: Sequence[Any]) -> str | None:
    """Why the policy or a sink among `parts` could not tell whose trajectory this is."""
    for part in parts:
        if part.type == "sagemaker":
            from orchestrator.sagemaker.ticket import ROW_COLUMNS, BadTicket, read_ticket

            row = task.row
            if isinstance(part, SinkSection):
                row = {column: row[column] for column in ROW_COLUMNS if column in row}
            try:
                read_ticket(task.context or row, part.allowed_endpoints)
            except BadTicket as problem:
                return f"SageMaker cannot take this task: {problem}"
    return None
