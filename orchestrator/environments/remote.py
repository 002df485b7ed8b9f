"""What the environments that live behind a server have in common."""

from typing import Annotated

from pydantic import Field

from orchestrator.config.base import OneOrMany, Url, Variable
from orchestrator.environments.base import Environment, EnvironmentSection
from orchestrator.secrets import Secrets


class RemoteSection(EnvironmentSection):
    url: Annotated[list[Url], Field(min_length=1), OneOrMany]
    """One server, or several that run the same environment."""
    token_env: Variable | None = None

    operational = EnvironmentSection.operational | {"url", "token_env"}

    def build(self, secrets: Secrets) -> Environment:
        return self.connect(secrets)

    def connect(self, secrets: Secrets) -> Environment:
        """The client for the servers at `url`."""
        raise NotImplementedError
