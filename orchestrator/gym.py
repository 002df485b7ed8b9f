"""Public: reads what a `gymnasium` environment stored. Kept apart because it needs Gymnasium and numpy."""

from orchestrator.environments.gym.encoding import decode

__all__ = ["decode"]
