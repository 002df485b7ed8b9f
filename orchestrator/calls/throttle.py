"""The limits of one endpoint, shared by all who call it: concurrency, rates and the waits it asks for."""

import asyncio
import time
from collections.abc import Awaitable
from typing import Protocol

from orchestrator.calls.gates import RateGate, Slots
from orchestrator.calls.limits import AdaptiveLimit
from orchestrator.calls.outage import SharedPause
from orchestrator.errors import RetryLater
from orchestrator.sections.base import Count, Positive, Section
from orchestrator.telemetry.activity import Cause
from orchestrator.telemetry.stats import Stage

# Providers enforce a limit a minute over shorter spans too, so a minute's worth must not go at once.
BURST_S = 1.0


class CallLimits(Section):
    timeout_s: Positive = 600
    max_attempts: Count = 8
    outage_s: Positive = 300
    max_concurrency: Count | None = None
    requests_per_minute: Positive | None = None

    operational = frozenset(
        {"timeout_s", "max_attempts", "outage_s", "max_concurrency", "requests_per_minute"}
    )


class Limiter(Protocol):
    """What a guard asks of a `Throttle`, which may be in another process."""

    stage: Stage
    counts_tokens: bool
    answered_elsewhere: int
    """Grows when the endpoint answers another process."""

    @property
    def may_delay(self) -> bool:
        """Whether a call that has its slot must still `take_turn`."""

    def try_acquire(self) -> bool:
        """Takes a slot if one is free, and the call need not `take_turn`."""

    def acquire(self, tokens: float) -> Awaitable[None]:
        """A slot, which must be released."""

    async def take_turn(self, tokens: float) -> None: ...

    def sent(self) -> int:
        """Returns the epoch to give to `refused`."""

    def answered(self) -> None: ...

    def refused(self, epoch: int) -> None:
        """The call was refused as overload."""

    def heed(self, fault: RetryLater) -> None:
        """Take note of the wait that a failed call was asked for, if any."""

    def refund(self, tokens: float) -> None: ...

    def release(self) -> None: ...


class Throttle:
    """Admits calls within an endpoint's concurrency and rate limits. Every try counts, retries included."""

    answered_elsewhere = 0

    def __init__(
        self, limits: CallLimits, stage: Stage, concurrency: int, tokens_per_minute: float | None = None
    ) -> None:
        self.stage = stage
        self.adaptive = AdaptiveLimit(min(concurrency, limits.max_concurrency or concurrency))
        self.slots = Slots(self.adaptive.limit, stage, "max_concurrency")
        self.tokens = self._gate(tokens_per_minute, "tokens_per_minute")
        self._requests = self._gate(limits.requests_per_minute, "requests_per_minute")
        self.counts_tokens = self.tokens is not None
        self._pause = SharedPause()
        stage.capacity = self.adaptive.limit

    @property
    def may_delay(self) -> bool:
        return bool(self._pause.until or self._requests or self.tokens)

    @property
    def held_up(self) -> bool:
        """Whether one more call, from any process, would only wait."""
        queues = (self.slots, self.tokens, self._requests)
        return any(queue and queue.waiters for queue in queues) or time.monotonic() < self._pause.until

    def try_acquire(self) -> bool:
        return not self.may_delay and self.slots.try_acquire()

    def acquire(self, tokens: float) -> Awaitable[None]:
        return self.slots.acquire()

    async def take_turn(self, tokens: float) -> None:
        while True:
            while (wait := self._pause.until - time.monotonic()) > 0:
                with self.stage.held_by("retry_after", lambda: Cause(until=self._pause.until)):
                    await asyncio.sleep(wait)
            self._pause.until = 0.0
            if self.tokens is not None and tokens:
                await self.tokens.take(tokens)
            if self._requests is not None:
                await self._requests.take()
            if not self._pause.until:
                return

    def sent(self) -> int:
        self.adaptive.sent(self.slots.used)
        return self.adaptive.epoch

    def refused(self, epoch: int) -> None:
        self.adaptive.refused(epoch, time.monotonic())

    def refund(self, tokens: float) -> None:
        if self.tokens is not None:
            self.tokens.give(tokens)

    def answered(self) -> None:
        self._pause.answered()
        self.adaptive.answered()

    def heed(self, fault: RetryLater) -> None:
        self._pause.failed(fault, time.monotonic())

    def release(self) -> None:
        self.slots.size = self.stage.capacity = self.adaptive.limit
        self.slots.release()

    def _gate(self, per_minute: float | None, name: str) -> RateGate | None:
        return RateGate(per_minute / 60, BURST_S, self.stage, name) if per_minute else None
