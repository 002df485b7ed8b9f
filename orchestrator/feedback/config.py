"""The `feedback` section."""

from typing import Annotated, Any, Literal, Protocol, runtime_checkable

from pydantic import Field

from orchestrator import plugins
from orchestrator.config.base import Count, Name, Positive, Section, Target, Url, Variable
from orchestrator.config.choice import by_type
from orchestrator.errors import RetryLater
from orchestrator.sagemaker.config import AllowedEndpoints
from orchestrator.secrets import Secrets
from orchestrator.types import Event


class Sink(Protocol):
    async def send(self, event: Event) -> None:
        """One try. `Refused` makes a dead letter, `StopRun` halts this sink, and anything else is retried."""

    async def probe(self) -> str:
        """Say whether the receiver can be reached, without sending it an event."""

    async def aclose(self) -> None: ...


@runtime_checkable
class RoutingSink(Sink, Protocol):
    """Has many receivers and tracks their outages itself, so that one's trouble pauses no other."""

    def put_off(self, event: Event) -> RetryLater | None:
        """Why the call must not be tried now, and for how long. Otherwise `send` follows."""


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

    @property
    def row_columns(self) -> tuple[str, ...]:
        """For a task without a context, these columns of its row take that place in each event."""
        return ()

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


class SageMakerSinkConfig(SinkSection):
    type: Literal["sagemaker"]
    allowed_endpoints: AllowedEndpoints | None = None

    @property
    def row_columns(self) -> tuple[str, ...]:
        from orchestrator.sagemaker.ticket import ROW_COLUMNS

        return ROW_COLUMNS

    def build(self, secrets: Secrets) -> Sink:
        from orchestrator.sagemaker.sink import SageMakerSink

        return SageMakerSink(self, secrets)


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


_Choices = WebhookConfig | SageMakerSinkConfig | PythonSinkConfig
SinkConfig = Annotated[_Choices, Field(discriminator="type"), by_type("sinks", _Choices)]
