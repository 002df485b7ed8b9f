"""An async engine for large-scale parallel rollouts."""
