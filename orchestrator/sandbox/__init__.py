"""Sandboxes: where a model's code runs. The names below are for a user's own back end."""

from typing import TYPE_CHECKING

from orchestrator.util.lazy import lazy_names

if TYPE_CHECKING:
    from orchestrator.sandbox.base import Result, Sandbox
    from orchestrator.sandbox.unconfined import UnconfinedSandbox

__all__ = ["Result", "Sandbox", "UnconfinedSandbox"]

__getattr__ = lazy_names(__name__, Result="base", Sandbox="base", UnconfinedSandbox="unconfined")
