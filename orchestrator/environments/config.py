"""The `environment` section."""

from typing import Annotated, Any, Literal

from pydantic import Field

from orchestrator.config.base import Target
from orchestrator.config.choice import by_type
from orchestrator.dashscope.config import RolloutFunctionConfig
from orchestrator.environments.base import Environment, EnvironmentSection
from orchestrator.environments.chat import Chat
from orchestrator.environments.gym.config import GymnasiumConfig
from orchestrator.environments.http.config import HttpConfig
from orchestrator.environments.openenv.config import OpenEnvConfig
from orchestrator.environments.tools.config import ToolsConfig
from orchestrator.secrets import Secrets


class ChatConfig(EnvironmentSection):
    type: Literal["chat"]

    needs_prompt = True
    gives_reward = False

    def build(self, secrets: Secrets) -> Environment:
        return Chat()


class PythonEnvironmentConfig(EnvironmentSection):
    type: Literal["python"]
    target: Target
    args: dict[str, Any] = Field(default_factory=dict)

    def build(self, secrets: Secrets) -> Environment:
        from orchestrator.environments.python import PythonEnvironment

        return PythonEnvironment(self.target, self.args)


_Choices = (
    ChatConfig
    | PythonEnvironmentConfig
    | ToolsConfig
    | GymnasiumConfig
    | OpenEnvConfig
    | HttpConfig
    | RolloutFunctionConfig
)
EnvironmentConfig = Annotated[_Choices, Field(discriminator="type"), by_type("environments", _Choices)]
