"""What the rest of a job means for an RLlib trainer, and the jobs that no trainer could serve."""

from collections.abc import Sequence

from orchestrator.config.job import JobConfig
from orchestrator.config.load import Variant
from orchestrator.errors import ConfigError
from orchestrator.executors.config import WorkersSection
from orchestrator.rllib.config import RLlibConfig, RLlinkConfig


def step_weight(job: JobConfig) -> float:
    """How much the steps' own rewards count towards a rollout's."""
    return sum(g.weight for g in job.all_graders if g.type == "environment" and not g.metric_weights)


def learns_from_graders(job: JobConfig) -> bool:
    policy = job.policy
    trains = isinstance(policy, RLlibConfig | RLlinkConfig) and policy.training
    return trains and (len(job.all_graders) > 1 or step_weight(job) != 1)


def check(variants: Sequence[Variant]) -> None:
    clients: dict[tuple[str, int], str] = {}
    for name, _, job in variants:
        policy = job.policy
        if isinstance(policy, RLlinkConfig):
            address = policy.host.lower().replace("localhost", "127.0.0.1"), policy.port
            if (first := clients.setdefault(address, name)) != name:
                raise ConfigError(
                    f"policy.port: the variants {first} and {name} both use port {policy.port} of "
                    f"{policy.host}, but an rllink trainer takes one client. Give each a port of its own."
                )
        if not learns_from_graders(job):
            continue
        if isinstance(policy, RLlibConfig) and policy.agents is not None:
            raise ConfigError(
                "graders: they give one reward for a rollout, and do not say which of policy.agents earned "
                'it. Remove them and reward each agent in info["rewards"], or set policy.training: false.'
            )
        if isinstance(job.executor, WorkersSection):
            raise ConfigError(
                "graders: the trainer must get their reward, which is settled after a worker has let go of "
                "the episode. Use executor: {type: local}."
            )
