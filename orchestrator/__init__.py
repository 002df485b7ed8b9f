"""An async engine for large-scale parallel rollouts.

The names below, and those that the docs import from other modules, are the public API. The rest may change.
"""

import importlib
from typing import TYPE_CHECKING, Any

from orchestrator.errors import ConfigError, Refused, RetryLater, StopRun
from orchestrator.types import (
    Batch,
    BatchStats,
    EarlierScore,
    Event,
    Failure,
    Group,
    Message,
    Outcome,
    Reply,
    Rollout,
    Score,
    Step,
    StopReason,
    Task,
    TokenRecord,
    Trajectory,
    Turn,
)

if TYPE_CHECKING:
    from orchestrator.analysis.summary import Summary
    from orchestrator.engine import Orchestrator
    from orchestrator.ledger.reader import read_rollouts

__all__ = [
    "Batch",
    "BatchStats",
    "ConfigError",
    "EarlierScore",
    "Event",
    "Failure",
    "Group",
    "Message",
    "Orchestrator",
    "Outcome",
    "Refused",
    "Reply",
    "RetryLater",
    "Rollout",
    "Score",
    "Step",
    "StopReason",
    "StopRun",
    "Summary",
    "Task",
    "TokenRecord",
    "Trajectory",
    "Turn",
    "read_rollouts",
]

# Imported on first use, so that `rollout --help` and a grader's process do not pay for the whole engine.
_LAZY = {"Orchestrator": "engine", "Summary": "analysis.summary", "read_rollouts": "ledger.reader"}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'orchestrator' has no attribute {name!r}")
    return getattr(importlib.import_module(f"orchestrator.{_LAZY[name]}"), name)
