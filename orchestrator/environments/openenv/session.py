"""Plays episodes on one connection. Only an observation's own fields ever reach the model."""

from dataclasses import dataclass
from typing import Any

from orchestrator import codec
from orchestrator.environments.openenv import wire
from orchestrator.environments.openenv.connection import Connection
from orchestrator.errors import Fault, Refused
from orchestrator.plugins import AsyncCall
from orchestrator.types import Reply, Step, Task


@dataclass(frozen=True, kw_only=True)
class Rules:
    """What all sessions of an environment share."""

    reset: dict[str, Any]
    instructions: str
    to_action: AsyncCall
    to_text: AsyncCall


async def plain_text(fields: dict[str, Any]) -> str:
    if len(fields) == 1 and isinstance(text := next(iter(fields.values())), str):
        return text
    return codec.dumps(fields).decode()


class OpenEnvSession:
    def __init__(self, connection: Connection, rules: Rules) -> None:
        self._connection = connection
        self._rules = rules

    async def reset(self, task: Task) -> Step:
        data = {"seed": task.seed, **self._rules.reset, **(task.reset or {})}
        found = wire.read_observation(await self._connection.request("reset", data), "reset")
        text = await self._text(found)
        parts = ("" if text == "{}" else text, self._rules.instructions)
        return Step("\n\n".join(filter(None, parts)) or None, done=found.done, info=found.info)

    async def step(self, reply: Reply) -> Step:
        try:
            action = await self._rules.to_action(reply.text)
        except ValueError as error:
            return _invalid(str(error) or "the reply could not be read as an action.")
        if not isinstance(action, dict):
            raise Refused(
                f"environment.action returned {type(action).__name__}. "
                "Return the action as a dict, or raise ValueError if the reply holds none.",
                kind="bad_return",
            )
        frame = await self._connection.request("step", action)
        if problem := wire.rejection(frame, action):
            return _invalid(problem)
        found = wire.read_observation(frame, "step")
        reward = None if found.reward is None else float(found.reward)
        return Step(await self._text(found), reward, found.done, info=found.info)

    async def state(self) -> Any:
        frame = await self._connection.request("state")
        # An environment whose state cannot be serialised fails this way every time, yet plays well.
        if frame.code == "EXECUTION_ERROR":
            return None
        if frame.type != "state":
            raise wire.fault(frame, "state")
        return frame.data

    async def healthy(self) -> bool:
        try:
            await self.state()
        except Fault:
            return False
        return True

    async def close(self) -> None:
        await self._connection.close()

    async def _text(self, found: wire.Observation) -> str:
        text = await self._rules.to_text(found.visible)
        if not isinstance(text, str):
            raise Refused(
                f"environment.observation returned {type(text).__name__}. Return text.", kind="bad_return"
            )
        return text


def _invalid(problem: str) -> Step:
    return Step(f"Invalid action: {problem}", info={"invalid_action": problem})
