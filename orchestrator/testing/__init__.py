"""A simulated model, environment and feedback receiver, for the demo and for testing your own code."""

from orchestrator.testing.environment import SimulatedEnvironment
from orchestrator.testing.model import SimulatedModel
from orchestrator.testing.receiver import SimulatedReceiver

__all__ = ["SimulatedEnvironment", "SimulatedModel", "SimulatedReceiver"]
