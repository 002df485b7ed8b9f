"""A tool environment with one tool: `python server.py PORT`."""

import sys

import uvicorn
from fastmcp import FastMCP
from openenv.core.env_server import Observation, State, create_fastapi_app
from openenv.core.env_server.mcp_environment import MCPEnvironment
from openenv.core.env_server.mcp_types import CallToolAction, CallToolObservation


def count_letter(word: str, letter: str) -> int:
    """Count how often a letter occurs in a word."""
    return word.lower().count(letter.lower())


class Letters(MCPEnvironment):
    SUPPORTS_CONCURRENT_SESSIONS = True

    def __init__(self):
        super().__init__(FastMCP("letters", tools=[count_letter]))

    def reset(self, seed=None, episode_id=None):
        return Observation()

    def _step_impl(self, action, **_):
        raise ValueError("this environment takes only tool calls")

    @property
    def state(self):
        return State()


if __name__ == "__main__":
    app = create_fastapi_app(Letters, CallToolAction, CallToolObservation, max_concurrent_envs=8)
    uvicorn.run(app, host="127.0.0.1", port=int(sys.argv[1]))
