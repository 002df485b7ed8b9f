"""The `http` section of a job file. Reading it loads no network code."""

from typing import Literal

from pydantic import field_validator

from orchestrator.environments.base import Environment
from orchestrator.environments.remote import RemoteSection
from orchestrator.secrets import Secrets


class HttpConfig(RemoteSection):
    type: Literal["http"]

    @field_validator("url")
    @classmethod
    def _plain_http(cls, urls: list[str]) -> list[str]:
        if any(url.lower().startswith("ws") for url in urls):
            raise ValueError("write an http:// or https:// URL, or use `type: openenv` for a WebSocket")
        return urls

    def connect(self, secrets: Secrets) -> Environment:
        from orchestrator.environments.http.environment import HttpEnvironment

        return HttpEnvironment(self, secrets)
