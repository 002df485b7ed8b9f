"""Reads task files and turns their rows into tasks."""
