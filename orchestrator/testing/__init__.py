"""Checkers for your own environments and graders, and a simulated model, environment and receiver."""

import importlib
from typing import TYPE_CHECKING, Any

from orchestrator.testing.environment import SimulatedEnvironment
from orchestrator.testing.model import SimulatedModel
from orchestrator.testing.receiver import SimulatedReceiver

if TYPE_CHECKING:
    from orchestrator.testing.environment_check import check_environment
    from orchestrator.testing.grader_check import check_grader

__all__ = ["SimulatedEnvironment", "SimulatedModel", "SimulatedReceiver", "check_environment", "check_grader"]

# Imported on first use, so that a simulated service does not load the whole config.
_LAZY = {"check_environment": "environment_check", "check_grader": "grader_check"}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'orchestrator.testing' has no attribute {name!r}")
    return getattr(importlib.import_module(f"orchestrator.testing.{_LAZY[name]}"), name)
