from typing import Literal

from orchestrator.environments.base import EnvironmentSection


class GymnasiumConfig(EnvironmentSection):
    type: Literal["gymnasium"]
