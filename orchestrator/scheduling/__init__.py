"""Decides which rollout runs next, plays it, and keeps calls within their limits."""
