"""Plays each episode on the server that reset it. Only an observation's own fields reach the model."""

import asyncio
import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from orchestrator.environments.http import wire
from orchestrator.environments.http.catalogue import TaskActions
from orchestrator.environments.http.config import HttpConfig
from orchestrator.environments.http.server import Server
from orchestrator.environments.http.servers import Servers
from orchestrator.errors import Fault, Refused
from orchestrator.plugins import AsyncCall
from orchestrator.types import Reply, Step, Task

_STATE_WAIT_S = 10.0


@dataclass(frozen=True)
class Rules:
    """What all sessions of an environment share."""

    config: HttpConfig
    to_action: AsyncCall | None
    to_text: AsyncCall


@dataclass
class _Episode:
    server: Server
    id: str | int
    task_id: Any
    actions: TaskActions
    steps: int = 0


class HttpSession:
    def __init__(self, servers: Servers, rules: Rules, on_close: Callable[["HttpSession"], None]) -> None:
        self._servers = servers
        self._rules = rules
        self._on_close = on_close
        self._playing_on: Server | None = None
        self._episode: _Episode | None = None

    async def reset(self, task: Task) -> Step:
        config = self._rules.config
        data = {"seed": task.seed, **config.reset, **(task.reset or {})}
        if data["seed"] is None:
            del data["seed"]
        self._leave()
        server, answer = await self._servers.start(data)
        self._playing_on = server
        found = wire.read_observation(answer)
        if found.episode_id is None:
            raise server.stateless("its answer to /reset has no episode_id")
        # The server's word comes first: /grader scores by whichever task it is told.
        task_id = data.get("task_id") if found.task_id in (None, "") else found.task_id
        self._episode = _Episode(server, found.episode_id, task_id, server.catalogue.actions(task_id))
        text = await self._text(found)
        # The listing says nothing of the replies that a user's function understands.
        instruct = config.instructions and self._rules.to_action is None
        parts = ("" if text == "{}" else text, self._episode.actions.instructions if instruct else "")
        return Step("\n\n".join(filter(None, parts)) or None, done=found.done, truncated=found.truncated)

    async def step(self, reply: Reply) -> Step:
        episode = self._episode
        assert episode is not None
        try:
            action = await self._action(episode, reply.text)
        except ValueError as error:
            return _invalid(str(error) or "the reply could not be read as an action.")
        answer = await episode.server.request("step", {"episode_id": episode.id, "action": action})
        if problem := wire.rejection(answer):
            return _invalid(problem)
        if not answer.ok:
            raise Fault(answer.said, kind="execution_error" if answer.status >= 500 else "step_refused")
        found = wire.read_observation(answer)
        if found.episode_id is not None and str(found.episode_id) != str(episode.id):
            raise answer.malformed("is about another episode")
        reward = wire.number(found.reward)
        if reward is None and found.reward is not None:
            raise answer.malformed("has a reward that is not a finite number")
        episode.steps += 1
        return Step(await self._text(found), reward, found.done, found.truncated, found.info)

    async def state(self) -> Any:
        """Where the episode can be found again, and the server's `/state` if that names this episode."""
        episode = self._episode
        assert episode is not None
        state = None
        # The episode is whole by now, and a /state that fails is no reason to pay for it again.
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(min(_STATE_WAIT_S, self._rules.config.timeout_s / 2)):
                state = await episode.server.optional("state", episode_id=str(episode.id))
        self._leave()
        ours = isinstance(state, dict) and state.get("episode_id") in (episode.id, str(episode.id))
        return {
            "server": episode.server.name,
            "episode_id": episode.id,
            "task_id": episode.task_id,
            "steps": episode.steps,
            "state": state if ours else None,
        }

    async def healthy(self) -> bool:
        return any(server.up for server in self._servers.all)

    async def close(self) -> None:
        self._leave()
        self._on_close(self)

    def _leave(self) -> None:
        if self._playing_on is not None:
            self._servers.end(self._playing_on)
        self._playing_on = self._episode = None

    async def _action(self, episode: _Episode, reply: str) -> dict[str, Any]:
        own = self._rules.to_action
        action = episode.actions.format.parse(reply) if own is None else await own(reply)
        if not isinstance(action, dict):
            raise Refused(
                f"environment.action returned {type(action).__name__}. "
                "Return the action as a dict, or raise ValueError if the reply holds none.",
                kind="bad_return",
            )
        return {**action, "task_id": episode.task_id} if episode.actions.needs_task_id else action

    async def _text(self, found: wire.Observation) -> str:
        text = await self._rules.to_text(found.visible)
        if not isinstance(text, str):
            raise Refused(
                f"environment.observation returned {type(text).__name__}. Return text.", kind="bad_return"
            )
        return text


def _invalid(problem: str) -> Step:
    return Step(f"Invalid action: {problem}", info={"invalid_action": problem})
