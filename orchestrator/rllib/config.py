"""The `rllib` and `rllink` policy sections. Reading them needs neither Ray nor numpy."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from orchestrator.calls.resources import Resources
from orchestrator.config.executor import WorkersSection
from orchestrator.config.load import Variant
from orchestrator.errors import ConfigError
from orchestrator.policies.base import Policy, PolicySection
from orchestrator.rllib.space_config import Box, Discrete, MultiDiscrete, Space
from orchestrator.sections.base import Count, Positive, Section, Target, Url, bad_keys
from orchestrator.util.lazy import require

Activation = Literal["tanh", "relu", "elu", "silu", "swish", "linear"]


class _TrainerSection(PolicySection):
    """What both policies share. It refuses a job in which the trainer could not get the true reward."""

    training: bool = True
    target: Target = None
    args: dict[str, Any] = Field(default_factory=dict)

    @model_validator(mode="after")
    def _args_have_a_target(self) -> Self:
        if self.args and self.target is None:
            raise bad_keys({"args": "they are keywords for `target`, which is not set"})
        return self

    @property
    def learns(self) -> bool:
        return self.training

    def for_trial(self) -> Self:
        return self.model_copy(update={"training": False})

    @classmethod
    def check_variants(cls, variants: Sequence[Variant]) -> None:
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
            if not job.learns_from_graders:
                continue
            if isinstance(policy, RLlibConfig) and policy.agents is not None:
                raise ConfigError(
                    "graders: they give one reward for a rollout, and do not say which of policy.agents "
                    'earned it. Remove them and reward each agent in info["rewards"], or set '
                    "policy.training: false."
                )
            if isinstance(job.executor, WorkersSection):
                raise ConfigError(
                    "graders: the trainer must get their reward, which is settled after a worker has let "
                    "go of the episode. Use executor: {type: local}."
                )


class AgentConfig(Section):
    observation_space: Space | None = None
    action_space: Space | None = None


class RLlibConfig(_TrainerSection):
    """A trainer whose policy server chooses the actions. Every agent has both of its spaces."""

    type: Literal["rllib"]
    url: Url
    observation_space: Space | None = None
    action_space: Space | None = None
    agents: Annotated[dict[str, AgentConfig], Field(min_length=1)] | None = None
    # The server's listen queue holds five connections. One more waits a second for TCP to try again.
    max_concurrency: Count | None = 5

    operational = PolicySection.operational | {"url"}

    @field_validator("url")
    @classmethod
    def _is_http(cls, url: str) -> str:
        if not url.lower().startswith("http"):
            raise ValueError("a policy server speaks HTTP, as in http://127.0.0.1:9900")
        return url

    @field_validator("agents", mode="before")
    @classmethod
    def _names_alone(cls, agents: Any) -> Any:
        if not isinstance(agents, list | dict):
            return agents
        if not all(isinstance(name, str) and name not in ("", "__all__", "__common__") for name in agents):
            raise ValueError("an agent's id is text, other than __all__ and __common__. Quote a number.")
        return {name: (agents[name] if isinstance(agents, dict) else None) or {} for name in agents}

    @model_validator(mode="after")
    def _every_agent_has_spaces(self) -> Self:
        problems = {}
        for key in ("observation_space", "action_space"):
            lacking = [name for name, agent in (self.agents or {}).items() if getattr(agent, key) is None]
            if getattr(self, key) is None and (lacking or self.agents is None):
                whose = f", and the agent {lacking[0]!r} has none of its own" if lacking else ""
                problems[key] = f"it is missing{whose}. Give the trainer's, such as {{type: discrete, n: 2}}"
        if problems:
            raise bad_keys(problems)
        return self

    @property
    def endpoint(self) -> object:
        return self.url.rstrip("/")

    def build(self, resources: Resources) -> Policy:
        require("numpy", extra="rllib")
        from orchestrator.rllib.remote import RemoteInference

        return RemoteInference(self)


class RLlinkConfig(_TrainerSection):
    """A trainer that hands out its weights. Without `target`, the spaces must fit the built-in network."""

    type: Literal["rllink"]
    host: Annotated[str, Field(pattern=r"^[\w.:-]+$")] = "127.0.0.1"
    port: Annotated[Count, Field(le=65535)]
    observation_space: Space
    action_space: Space
    batch_steps: Count = 4000
    wait_for_update: bool = True
    refresh_s: Positive | None = 10
    activation: Activation = "tanh"
    head_activation: Activation = "relu"
    check_activations: bool = True
    unacknowledged: Literal["stop", "resend", "drop"] = "stop"

    operational = PolicySection.operational | {"host", "port", "batch_steps", "wait_for_update", "refresh_s"}
    operational |= {"check_activations", "unacknowledged"}

    @model_validator(mode="after")
    def _fits_the_default_network(self) -> Self:
        problems, advice = {}, "For any other, give your own function as `target`."
        if not (isinstance(self.observation_space, Box) and len(self.observation_space.shape) == 1):
            problems["observation_space"] = f"the built-in network takes a box with one axis. {advice}"
        if not self.has_distribution:
            served = "discrete, multi_discrete and a flat float box"
            problems["action_space"] = f"the built-in network serves {served}. {advice}"
        if problems and self.target is None:
            raise bad_keys(problems)
        return self

    @property
    def has_distribution(self) -> bool:
        space = self.action_space
        if isinstance(space, Box):
            return len(space.shape) == 1 and space.dtype.startswith("float")
        return isinstance(space, Discrete | MultiDiscrete)

    @property
    def endpoint(self) -> object:
        return self.host, self.port

    def check_workers(self) -> str | None:
        return "policy: an rllink trainer takes one client, so workers cannot share it"

    def build(self, resources: Resources) -> Policy:
        require("numpy", extra="rllib")
        from orchestrator.rllib.local import LocalInference

        return LocalInference(self, resources)
