"""The run directory: one SQLite file with the plan, the results and the feedback still owed."""
