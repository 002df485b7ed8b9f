"""The `openenv` section of a job file. Reading it loads no network code."""

from typing import Annotated, Any, Literal

from pydantic import Field

from orchestrator.config.base import OneOrMany, Target, Url, Variable
from orchestrator.environments.base import Environment, EnvironmentSection
from orchestrator.secrets import Secrets


class OpenEnvConfig(EnvironmentSection):
    type: Literal["openenv"]
    url: Annotated[list[Url], Field(min_length=1), OneOrMany]
    """One server, or several that run the same environment."""
    reset: dict[str, Any] = Field(default={})
    """Data for every reset. A task's own `reset` overrides it key by key."""
    action: Target = None
    """Turns a reply's text into the action. A ValueError from it means that the action is invalid."""
    observation: Target = None
    """Turns an observation's fields into text for the model."""
    instructions: bool = True
    """Whether the first observation says how to write an action. It never does when `action` is set."""
    token_env: Variable | None = None

    operational = EnvironmentSection.operational | {"url", "token_env"}

    def build(self, secrets: Secrets) -> Environment:
        from orchestrator.environments.openenv.environment import OpenEnv

        return OpenEnv(self, secrets)
