"""The `dashscope` environment and grader sections."""

from typing import Literal

from orchestrator.environments.base import EnvironmentSection
from orchestrator.grading.base import GraderSection


class RolloutFunctionConfig(EnvironmentSection):
    type: Literal["dashscope"]


class RewardFunctionConfig(GraderSection):
    type: Literal["dashscope"]
