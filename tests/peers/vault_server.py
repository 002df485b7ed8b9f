"""A tool environment on the real OpenEnv server: `python vault_server.py PORT ACTION_CLASS`.

A look at the vault's code costs 0.25. Opening it with that code earns 1 and ends the episode.
"""

import sys

import uvicorn
from fastmcp import FastMCP
from fastmcp.utilities.types import Image
from openenv.core import env_server
from openenv.core.env_server import mcp_types
from openenv.core.env_server.mcp_environment import MCPEnvironment


class Vault(MCPEnvironment):
    SUPPORTS_CONCURRENT_SESSIONS = True

    def __init__(self):
        super().__init__(FastMCP("vault", tools=[self.peek, self.unlock, self.kick, self.photo]))
        self.reset()

    def peek(self) -> dict:
        """Read the code."""
        self.earned = -0.25
        return {"code": self.code}

    def unlock(self, code: int) -> str:
        """Try a code."""
        self.opened = code == self.code
        self.earned = float(self.opened)
        return "open" if self.opened else "shut"

    def kick(self) -> str:
        raise RuntimeError("that hurt")

    def photo(self) -> Image:
        return Image(data=b"pixels", format="png")

    def reset(self, seed=0):
        self.code, self.opened, self.called = seed % 1000, False, []
        return env_server.Observation(metadata={"note": "hidden-metadata"})

    async def step_async(self, action, **kwargs):
        self.earned = None
        observation = await super().step_async(action, **kwargs)
        self.called.append(getattr(action, "tool_name", action.type))
        observation.reward, observation.done = self.earned, self.opened
        return observation

    def _step_impl(self, action, **_):
        raise ValueError("only tool calls")

    @property
    def state(self):
        return env_server.State(called=self.called)


if __name__ == "__main__":
    action = getattr(mcp_types, sys.argv[2])
    app = env_server.create_fastapi_app(Vault, action, mcp_types.CallToolObservation, max_concurrent_envs=2)
    uvicorn.run(app, host="127.0.0.1", port=int(sys.argv[1]), log_level="warning")
