"""The `feedback` section."""

from typing import Annotated, Any, Literal, Protocol

from pydantic import Field

from orchestrator import plugins
from orchestrator.config.base import Count, Name, Positive, Section, Target, Url, Variable
from orchestrator.config.choice import by_type
from orchestrator.secrets import Secrets
from orchestrator.types import Event


class Sink(Protocol):
    async def send(self, event: Event) -> None:
        """One try. `Refused` makes a dead letter, `StopRun` halts this sink, and anything else is retried."""

    async def probe(self) -> str:
        """Say whether the receiver can be reached, without sending it an event."""

    async def aclose(self) -> None: ...


class SinkSection(Section):
    type: Any
    name: Name | None = None
    rate_limit: Positive | None = None
    concurrency: Annotated[Count, Field(le=1024)] = 32
    timeout_s: Positive = 30
    outage_s: Positive = 60

    @property
    def label(self) -> str:
        return self.name or str(self.type)

    def build(self, secrets: Secrets) -> Sink:
        """Called on the event loop."""
        raise NotImplementedError


class WebhookConfig(SinkSection):
    type: Literal["webhook"]
    url: Url
    token_env: Variable | None = None
    token_header: Annotated[str, Field(pattern=r"^[A-Za-z0-9_-]+$")] = "Authorization"

    def build(self, secrets: Secrets) -> Sink:
        from orchestrator.feedback.webhook import Webhook

        return Webhook(self, secrets)


class PythonSinkConfig(SinkSection):
    type: Literal["python"]
    target: Target
    args: dict[str, Any] = Field(default_factory=dict)

    @property
    def label(self) -> str:
        return self.name or plugins.name_of(self.target)

    def build(self, secrets: Secrets) -> Sink:
        from orchestrator.feedback.python import PythonSink

        return PythonSink(self.target, self.args)


_Choices = WebhookConfig | PythonSinkConfig
SinkConfig = Annotated[_Choices, Field(discriminator="type"), by_type("sinks", _Choices)]
