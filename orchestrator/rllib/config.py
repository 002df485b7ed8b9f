"""The `rllib` and `rllink` policy sections."""

from typing import Literal

from orchestrator.policies.base import PolicySection


class RLlibConfig(PolicySection):
    type: Literal["rllib"]


class RLlinkConfig(PolicySection):
    type: Literal["rllink"]
