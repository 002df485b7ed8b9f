"""Runs graders in processes, which can be killed where threads cannot."""
