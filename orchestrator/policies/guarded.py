"""A policy behind its guard, with its tokens counted and limited."""

import asyncio
import typing

from orchestrator.errors import Fault, Refused, StopRun
from orchestrator.policies.base import PolicySection, RemotePolicy, Tools
from orchestrator.scheduling.deadlines import Allowance
from orchestrator.scheduling.guard import Guard
from orchestrator.telemetry.stats import Stage, Telemetry
from orchestrator.types import Message, Reply, text_of

_CHARS_PER_TOKEN = 4
_FIRST_GUESS = 512


class GuardedPolicy:
    def __init__(self, config: PolicySection, telemetry: Telemetry, stage: Stage, concurrency: int) -> None:
        self._config = config
        self._policy = config.build(telemetry.secrets)
        self.remote = typing.cast(RemotePolicy, self._policy) if hasattr(self._policy, "probe") else None
        probe = self.remote.probe if self.remote else None
        self._guard = Guard(config, stage, concurrency, probe, config.tokens_per_minute)
        self.breaker = self._guard.breaker
        self._reply_tokens = float(config.max_tokens or _FIRST_GUESS)
        self._replies = 0
        self._settings_check = asyncio.Lock()

    async def generate(
        self, messages: list[Message], tools: Tools = (), allowance: Allowance | None = None
    ) -> Reply:
        estimate = 0.0
        if self._config.tokens_per_minute:
            estimate = sum(len(text_of(m)) for m in messages) / _CHARS_PER_TOKEN + self._reply_tokens
        try:
            reply = await self._guard.call(
                lambda: self._policy.generate(messages, tools), allowance, estimate
            )
        except Refused as fault:
            if fault.kind == "bad_request":
                await self._check_settings()
            raise
        if estimate:
            self._settle(estimate, reply)
        return reply

    async def aclose(self) -> None:
        await self._guard.aclose()
        await self._policy.aclose()

    def _settle(self, estimate: float, reply: Reply) -> None:
        written = reply.completion_tokens or len(reply.text) / _CHARS_PER_TOKEN
        if reply.prompt_tokens:
            self._guard.refund(estimate - reply.prompt_tokens - written)
        self._replies += 1
        self._reply_tokens += (written - self._reply_tokens) / min(self._replies, 20)

    async def _check_settings(self) -> None:
        """If a harmless prompt is refused too, the job's settings are at fault, and not this task."""
        remote, breaker = self.remote, self.breaker
        async with self._settings_check:
            if remote is None or breaker.successes:
                return
            try:
                await self._guard.call(lambda: remote.probe(brief=False))
            except StopRun:
                raise
            except Fault as fault:
                if fault.kind == "bad_request":
                    breaker.stop(StopRun(f"{fault}. It refuses any prompt: check sampling.", kind=fault.kind))
                await breaker.passable()
