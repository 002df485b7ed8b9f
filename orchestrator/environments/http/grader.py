"""Asks `/grader` on the server that played an episode, and on no other.

Ids need not be unique between servers, so another's answer could be the score of a different episode.
"""

import asyncio
from typing import Any

from orchestrator import net
from orchestrator.environments.http import wire
from orchestrator.environments.http.environment import HttpEnvironment
from orchestrator.environments.http.server import Server
from orchestrator.environments.managed.environment import TICKET, ManagedEnvironment
from orchestrator.errors import ConfigError, Refused, RetryLater, StopRun
from orchestrator.grading.base import Resources
from orchestrator.types import Score, Trajectory


class EpisodeGrader:
    def __init__(self, resources: Resources) -> None:
        environment = resources.environment
        self._managed = environment if isinstance(environment, ManagedEnvironment) else None
        client = self._managed.template if self._managed else environment
        if not isinstance(client, HttpEnvironment):
            raise ConfigError(
                "the episode grader asks the server that played the episode. Give the job an environment "
                "with `type: http`, or choose another grader."
            )
        self._client = client

    async def start(self) -> None:
        if self._managed:
            self._managed.keep_for_grading()

    async def grade(self, trajectory: Trajectory) -> Score:
        episode = trajectory.state
        if not (isinstance(episode, dict) and episode.keys() >= {"server", "episode_id", "task_id", "steps"}):
            raise Refused("this trajectory was not played in an http environment", kind="episode_lost")
        again = False
        try:
            return _score(await self._ask(self._server_of(episode), episode), episode)
        except RetryLater:
            again = True
            raise
        finally:
            if self._managed and not again:
                self._managed.graded(episode.get(TICKET))

    async def aclose(self) -> None:
        """The connections are the environment's."""

    def _server_of(self, episode: dict[str, Any]) -> Server:
        client: object = self._client
        advice = "which is not in environment.url. Put it back there to grade the episode"
        if self._managed or TICKET in episode:
            client = self._managed and self._managed.client_for(episode.get(TICKET))
            advice = "and that server is not among the replicas now running"
        server = client.server_named(episode["server"]) if isinstance(client, HttpEnvironment) else None
        if server is None:
            raise Refused(f"the episode was played on {episode['server']}, {advice}", kind="episode_lost")
        return server

    async def _ask(self, server: Server, episode: dict[str, Any]) -> wire.Answer:
        body = {key: episode[key] for key in ("episode_id", "task_id") if episode[key] is not None}
        timeout_s = self._client.config.timeout_s
        try:
            async with asyncio.timeout(timeout_s):
                return await server.request("grader", body)
        except TimeoutError:
            message = f"/grader on {server.where} gave no answer within timeout_s ({timeout_s:g} s)"
            raise RetryLater(message, kind="timeout") from None


def _score(answer: wire.Answer, episode: dict[str, Any]) -> Score:
    if answer.status in (405, 501):
        raise StopRun(f"{answer.said}. This server does not grade: choose another grader.", kind="no_route")
    if answer.status in (408, 429) or answer.status >= 500:
        raise RetryLater(answer.said, after_s=net.retry_after(answer.headers))
    # The server has the episode and agrees that it is empty. That is a missing answer, and leaving it
    # out would raise the mean of a model that cannot write an action.
    if answer.status == 404 and answer.reason == "no_actions" and episode["steps"] == 0:
        return Score(0.0, note="the policy made no valid action")
    if answer.status in (404, 410):
        advice = "The server has forgotten the episode, as after a restart, or has no /grader."
        raise Refused(f"{answer.said}. {advice}", kind="episode_lost")
    if not answer.ok:
        raise Refused(answer.said)
    reply = answer.json
    if not isinstance(reply, dict) or (value := wire.number(reply.get("score"))) is None:
        raise answer.malformed("has no `score` that is a finite number")
    for key in ("episode_id", "task_id"):
        if None not in (reply.get(key), episode[key]) and str(reply[key]) != str(episode[key]):
            raise answer.malformed(f"has another {key}")
    parts = reply["breakdown"] if isinstance(reply.get("breakdown"), dict) else {}
    return Score(value, {name: n for name, part in parts.items() if (n := wire.number(part)) is not None})
