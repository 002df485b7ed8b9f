"""A simulated model, environment and feedback receiver, for the demo and for testing your own code."""
