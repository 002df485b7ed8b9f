"""Plays environments behind plain HTTP routes that key episodes by id. Only this package knows the format."""
