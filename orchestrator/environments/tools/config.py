from typing import Literal

from orchestrator.environments.base import EnvironmentSection


class ToolsConfig(EnvironmentSection):
    type: Literal["tools"]
