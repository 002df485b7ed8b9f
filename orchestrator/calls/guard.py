"""Every call to a model or a grading service goes through a guard: limits, deadline, retries, breaker."""

import asyncio
import functools
import time
from collections.abc import Awaitable, Callable
from typing import TypeVar

from orchestrator.calls.breaker import Breaker
from orchestrator.calls.deadlines import Allowance, timed
from orchestrator.calls.outage import excessive_wait
from orchestrator.calls.resources import Resources
from orchestrator.calls.retrying import Forgiven, retry
from orchestrator.calls.throttle import CallLimits, Limiter
from orchestrator.calls.version_gate import PolicyVersionGate
from orchestrator.errors import Fault, RetryLater, StopRun
from orchestrator.telemetry import activity

T = TypeVar("T")

# A server that has never taken a connection is more often a wrong URL than an outage.
FIRST_CONTACT_S = 10.0
PROBE_TIMEOUT_S = 60.0


class Guard:
    """A call returns, raises `StopRun`, or raises the `Fault` that it caused itself: an outage costs it no
    attempt. It holds a slot of the endpoint only while it runs, or waits for what holds up all calls there.
    """

    def __init__(
        self,
        limits: CallLimits,
        throttle: Limiter,
        resources: Resources,
        probe: Callable[[], Awaitable[object]] | None = None,
        version_gate: PolicyVersionGate | None = None,
    ) -> None:
        self._limits = limits
        self.timeout_s = limits.timeout_s
        self._clock = resources.clock
        self._throttle = throttle
        self._stage = throttle.stage
        self._probe = probe
        self._version_gate = version_gate or PolicyVersionGate()
        self._waiting = 0
        self.breaker = Breaker(self._send_probe, self._stage, self._patience, resources.background)
        resources.breakers.append(self.breaker)

    @property
    def held_up(self) -> bool:
        """Whether one more call would only wait."""
        return self._waiting > 0 or self.breaker.blocks

    def call(
        self,
        send: Callable[[], Awaitable[T]],
        allowance: Allowance | None = None,
        tokens: float = 0,
        delay: Callable[[], float] | None = None,
    ) -> Awaitable[T]:
        """`tokens` is an estimate, to be corrected at the throttle once the true count is known.

        `delay` gives the seconds that this call must still wait, for a reason that others do not share.
        """
        try_once = functools.partial(self._try_once, send, allowance, tokens, delay)
        return retry(try_once, self._stage, self._limits.max_attempts, self._limits.outage_s)

    async def aclose(self) -> None:
        await self.breaker.aclose()

    async def _try_once(
        self,
        send: Callable[[], Awaitable[T]],
        allowance: Allowance | None,
        tokens: float,
        delay: Callable[[], float] | None,
        last: bool,
    ) -> T:
        # One coroutine, since each further layer would slow down every model call.
        breaker, throttle, version_gate = self.breaker, self._throttle, self._version_gate
        answers, outages = breaker.successes + throttle.answered_elsewhere, breaker.outages
        try:
            if breaker.blocks or delay or version_gate.paused or not throttle.try_acquire():
                await self._admit(tokens, delay)
            epoch = throttle.sent()
            direct = version_gate.call_began()
            try:
                result = await timed(send(), self._stage, self.timeout_s, allowance, self._clock)
                throttle.answered()
                breaker.succeeded()
                return result
            except RetryLater as fault:
                if fault.overload:
                    throttle.refused(epoch)
                raise
            finally:
                version_gate.call_ended(direct)
                throttle.release()
        except StopRun as reason:
            breaker.stop(reason)
            raise
        except RetryLater as fault:
            self._heed(fault)
            if self._probe is not None:
                breaker.failed()
                if last:
                    breaker.trip()  # before giving up, find out whose fault it is
                    await breaker.passable()
            if breaker.outages > outages or (fault.overload and self._answers() > answers):
                raise Forgiven(str(fault), kind=fault.kind, after_s=fault.after_s) from fault.__cause__
            raise

    async def _admit(self, tokens: float, delay: Callable[[], float] | None) -> None:
        """Returns with a slot, when the call may be sent at once."""
        breaker, throttle, has_slot = self.breaker, self._throttle, False
        self._waiting += 1
        try:
            while not has_slot:
                if breaker.blocks:
                    await breaker.passable()
                while delay and (seconds := delay()) > 0:
                    cause = functools.partial(activity.Cause, until=time.monotonic() + seconds)
                    with activity.waiting(self._stage, "retry_after", cause):
                        await asyncio.sleep(seconds)
                await throttle.acquire(tokens)
                has_slot = True
                # Trouble that began meanwhile is waited out without the slot: another model may need it.
                if breaker.blocks or (delay and delay() > 0):
                    has_slot = False
                    throttle.release()
            if throttle.may_delay:
                await throttle.take_turn(tokens)
            if self._version_gate.paused:
                await self._version_gate.passable(self._stage)
        except BaseException:
            if has_slot:
                throttle.release()
            raise
        finally:
            self._waiting -= 1

    def _answers(self) -> int:
        return self.breaker.successes + self._throttle.answered_elsewhere

    def _heed(self, fault: RetryLater) -> None:
        if reason := excessive_wait(fault, self._limits.outage_s):
            self.breaker.stop(reason)
            raise reason
        self._throttle.heed(fault)

    async def _send_probe(self) -> None:
        assert self._probe is not None
        await self._throttle.take_turn(0)
        if self._version_gate.paused:
            await self._version_gate.passable(self._stage)
            self.breaker.restart_patience()
        try:
            await timed(self._probe(), self._stage, min(self.timeout_s, PROBE_TIMEOUT_S), clock=self._clock)
        except RetryLater as fault:
            self._heed(fault)
            raise

    def _patience(self, fault: Fault) -> float:
        unreached = fault.kind == "connection" and not self._answers()
        if unreached and "outage_s" not in self._limits.model_fields_set:
            return FIRST_CONTACT_S
        return self._limits.outage_s
