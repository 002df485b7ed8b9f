from typing import Literal

from orchestrator.environments.base import EnvironmentSection


class HttpConfig(EnvironmentSection):
    type: Literal["http"]
