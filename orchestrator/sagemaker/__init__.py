"""SageMaker's multi-turn RL (RFT): a policy, a sink, an agent and a durable feedback client."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from orchestrator.sagemaker.client import AsyncFeedbackClient, FeedbackClient

__all__ = ["AsyncFeedbackClient", "FeedbackClient"]


def __getattr__(name: str) -> Any:
    # On first use, since every job's config imports this package.
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.client"), name)
