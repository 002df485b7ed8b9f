"""A model as a grader."""
