"""The `http` section of a job file. Reading it loads no network code."""

from typing import Any, Literal

from pydantic import Field, field_validator

from orchestrator.config.base import Target
from orchestrator.environments.base import Environment
from orchestrator.environments.remote import RemoteSection
from orchestrator.secrets import Secrets


class HttpConfig(RemoteSection):
    type: Literal["http"]
    reset: dict[str, Any] = Field(default={})
    """Data for every reset. A task's own `reset` overrides it key by key."""
    action: Target = None
    """Turns a reply's text into the action. A ValueError from it means that the action is invalid."""
    observation: Target = None
    """Turns an observation's fields into text for the model."""
    instructions: bool = True
    """Whether the first observation says how to write an action. It never does when `action` is set."""

    @field_validator("url")
    @classmethod
    def _plain_http(cls, urls: list[str]) -> list[str]:
        if any(url.lower().startswith("ws") for url in urls):
            raise ValueError("write an http:// or https:// URL, or use `type: openenv` for a WebSocket")
        return urls

    def connect(self, secrets: Secrets) -> Environment:
        from orchestrator.environments.http.environment import HttpEnvironment

        return HttpEnvironment(self, secrets)
