"""Every call to one remote service goes through its guard: limits, deadline, retries and breaker.

Each try spends from the rate limits. A call either returns, raises `StopRun`, or raises the `Fault`
that is its own doing; an outage is never charged to it.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable
from typing import TypeVar

from orchestrator.config.base import Count, Positive, Section
from orchestrator.errors import Fault, RetryLater, StopRun
from orchestrator.scheduling.breaker import Breaker
from orchestrator.scheduling.deadlines import Allowance, timed
from orchestrator.scheduling.gates import RateGate, Slots
from orchestrator.scheduling.limits import AdaptiveLimit
from orchestrator.scheduling.retrying import back_off
from orchestrator.telemetry.stats import Stage

T = TypeVar("T")

# Providers enforce a limit a minute over shorter spans too, so a minute's worth must not go at once.
BURST_S = 1.0
# Bounds the tries that are forgiven, or a flapping server could keep a call alive for ever.
MAX_FORGIVEN = 50
# A server that has never taken a connection is more often a wrong URL than an outage.
FIRST_CONTACT_S = 10.0
PROBE_TIMEOUT_S = 60.0


class CallLimits(Section):
    timeout_s: Positive = 600
    max_attempts: Count = 8
    outage_s: Positive = 300
    max_concurrency: Count | None = None
    requests_per_minute: Positive | None = None

    operational = frozenset(
        {"timeout_s", "max_attempts", "outage_s", "max_concurrency", "requests_per_minute"}
    )


class Guard:
    def __init__(
        self,
        limits: CallLimits,
        stage: Stage,
        concurrency: int,
        probe: Callable[[], Awaitable[object]] | None = None,
        tokens_per_minute: float | None = None,
    ) -> None:
        self._limits = limits
        self._stage = stage
        self._probe = probe
        self._adaptive = AdaptiveLimit(min(concurrency, limits.max_concurrency or concurrency))
        self._slots = Slots(self._adaptive.limit, stage, "max_concurrency")
        self._requests = self._gate(limits.requests_per_minute, "requests_per_minute")
        self._tokens = self._gate(tokens_per_minute, "tokens_per_minute")
        self.breaker = Breaker(self._send_probe, stage, self._patience)
        self._asked_to_wait = 0
        self._paused_until = 0.0
        stage.capacity = self._adaptive.limit

    async def call(
        self, send: Callable[[], Awaitable[T]], allowance: Allowance | None = None, tokens: float = 0
    ) -> T:
        """`tokens` is an estimate, to be corrected with `refund` once the true count is known."""
        breaker, failures, forgiven = self.breaker, 0, 0
        while True:
            successes, outages = breaker.successes, breaker.outages
            try:
                return await self._try(send, allowance, tokens)
            except StopRun as reason:
                breaker.stop(reason)
                raise
            except RetryLater as fault:
                self._heed(fault)
                if self._probe is not None:
                    breaker.failed()
                    if failures + 1 >= self._limits.max_attempts:
                        breaker.trip()  # before giving up, find out whose fault it is
                        await breaker.passable()
                backpressure = fault.overload and breaker.successes > successes
                if (backpressure or breaker.outages > outages) and forgiven < MAX_FORGIVEN:
                    forgiven += 1
                else:
                    failures += 1
                if failures >= self._limits.max_attempts:
                    raise Fault(f"{fault} (tried {failures + forgiven} times)", kind=fault.kind) from None
                await back_off(self._stage, fault, max(failures, 1))

    def refund(self, tokens: float) -> None:
        if self._tokens is not None:
            self._tokens.give(tokens)

    async def aclose(self) -> None:
        await self.breaker.aclose()

    async def _try(self, send: Callable[[], Awaitable[T]], allowance: Allowance | None, tokens: float) -> T:
        await self._slots.acquire()
        try:
            await self.breaker.passable()
            if self._paused_until or self._requests or self._tokens:
                await self._take_turn(tokens)
            epoch = self._adaptive.epoch
            self._adaptive.sent(self._slots.used)
            try:
                result = await timed(send(), self._stage, self._limits.timeout_s, allowance)
            except RetryLater as fault:
                if fault.overload:
                    self._adaptive.refused(epoch, time.monotonic())
                raise
            self._asked_to_wait = 0
            self._adaptive.answered()
            self.breaker.succeeded()
            return result
        finally:
            self._slots.size = self._stage.capacity = self._adaptive.limit
            self._slots.release()

    async def _take_turn(self, tokens: float) -> None:
        while True:
            while (wait := self._paused_until - time.monotonic()) > 0:
                with self._stage.held_by("retry_after"):
                    await asyncio.sleep(wait)
            self._paused_until = 0.0
            if self._tokens is not None and tokens:
                await self._tokens.take(tokens)
            if self._requests is not None:
                await self._requests.take()
            if not self._paused_until:
                return

    def _heed(self, fault: RetryLater) -> None:
        if fault.after_s is None:
            return
        if fault.after_s > self._limits.outage_s:
            reason = StopRun(f"{fault}. It asks for a wait of {fault.after_s:.0f} s, longer than outage_s.")
            self.breaker.stop(reason)
            raise reason
        # One such answer delays its own call. Two with no success between them are meant for us all.
        self._asked_to_wait += 1
        if self._asked_to_wait > 1:
            self._paused_until = max(self._paused_until, time.monotonic() + fault.after_s)

    async def _send_probe(self) -> None:
        assert self._probe is not None
        await self._take_turn(0)
        try:
            await timed(self._probe(), self._stage, min(self._limits.timeout_s, PROBE_TIMEOUT_S))
        except RetryLater as fault:
            self._heed(fault)
            raise

    def _patience(self, fault: Fault) -> float:
        unreached = fault.kind == "connection" and not self.breaker.successes
        if unreached and "outage_s" not in self._limits.model_fields_set:
            return FIRST_CONTACT_S
        return self._limits.outage_s

    def _gate(self, per_minute: float | None, name: str) -> RateGate | None:
        return RateGate(per_minute / 60, BURST_S, self._stage, name) if per_minute else None
