"""A small environment on the real OpenEnv server: `python walk_server.py PORT SLOTS`.

Walk from 0 to a goal. Rewards take every form the protocol allows: 0.25 for getting closer, -1 for getting
further, null for staying put, and True at the goal. The reset's reward of 100 belongs to no step.
"""

import os
import sys
from typing import Literal

import uvicorn
from openenv.core.env_server import Action, Environment, Observation, State, create_fastapi_app
from pydantic import Field


class Move(Action):
    direction: Literal["left", "right", "stay"]
    distance: int = Field(ge=1, le=3)


class View(Observation):
    position: int
    goal: int
    scenery: str


class Walk(Environment):
    SUPPORTS_CONCURRENT_SESSIONS = True

    def __init__(self):
        super().__init__()
        self.resets = 0

    def reset(self, seed=None, goal=None, moves=10, scenery=0, broken=None):
        self.goal = seed % 9 + 1 if goal is None else goal
        self.moves, self.scenery, self.broken = moves, scenery, broken
        self.position = self.steps = 0
        self.resets += 1
        return self.view(100)

    def step(self, action):
        if self.broken == "raises":
            raise RuntimeError("the bridge is out")
        if self.broken == "pydantic":
            self.position = "nowhere"
            return self.view(0)
        before = abs(self.goal - self.position)
        self.position += {"left": -1, "right": 1, "stay": 0}[action.direction] * action.distance
        self.steps += 1
        after = abs(self.goal - self.position)
        return self.view(True if after == 0 else None if after == before else 0.25 if after < before else -1)

    def view(self, reward):
        return View(
            position=self.position,
            goal=self.goal,
            scenery="~" * self.scenery,
            reward=reward,
            done=self.position == self.goal or self.steps >= self.moves,
            metadata={"note": "hidden-metadata"},
        )

    @property
    def state(self):
        """Raises before the first reset, as many real environments do."""
        return State(step_count=self.steps, note="hidden-state", pid=os.getpid(), resets=self.resets)


if __name__ == "__main__":
    app = create_fastapi_app(Walk, Move, View, max_concurrent_envs=int(sys.argv[2]))
    uvicorn.run(app, host="127.0.0.1", port=int(sys.argv[1]), log_level="warning")
