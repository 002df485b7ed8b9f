"""Plays environments served by OpenEnv, over its WebSocket protocol. Only this package knows that format."""
