"""The `executor` section."""

from typing import Literal

from orchestrator.config.base import Section


class LocalConfig(Section):
    type: Literal["local"] = "local"


ExecutorConfig = LocalConfig
