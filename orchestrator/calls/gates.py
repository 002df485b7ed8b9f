"""First-come, first-served waiting on the limits in `limits`. A cancelled waiter takes nothing with it.

A lock would pass one waiter for each turn of the event loop, which under load is far below any limit.
"""

import asyncio
import time
from collections import deque

from orchestrator.calls.limits import TokenBucket
from orchestrator.telemetry.activity import Cause
from orchestrator.telemetry.stats import Stage


class RateGate:
    """Lets callers through in order, at no more than `per_second` beyond a burst of `burst_s` seconds."""

    def __init__(self, per_second: float, burst_s: float, stage: Stage, name: str) -> None:
        self._bucket = TokenBucket(per_second, max(1.0, per_second * burst_s), time.monotonic())
        self._stage = stage
        self._name = name
        self.waiters: deque[tuple[asyncio.Future[None], float]] = deque()
        self._timer: asyncio.TimerHandle | None = None
        self._per_second = per_second
        self._queued = self._passed = self._next_at = 0.0

    async def take(self, amount: float = 1) -> None:
        if not self.waiters and not self._bucket.take(amount, time.monotonic()):
            return
        waiter = asyncio.get_running_loop().create_future()
        self.waiters.append((waiter, amount))
        self._queued = place = self._queued + amount
        if len(self.waiters) == 1:
            self._admit()
        with self._stage.held_by(self._name, lambda: self._estimate(place)):
            await waiter

    def give(self, amount: float) -> None:
        self._bucket.give(amount, time.monotonic())
        self._admit()

    def _estimate(self, place: float) -> Cause:
        behind_the_first = place - self._passed - self.waiters[0][1] if self.waiters else 0
        return Cause(until=self._next_at + behind_the_first / self._per_second)

    def _admit(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None
        while self.waiters:
            waiter, amount = self.waiters[0]
            if not waiter.done():
                if wait := self._bucket.take(amount, time.monotonic()):
                    self._next_at = time.monotonic() + wait
                    self._timer = asyncio.get_running_loop().call_later(max(wait, 0.001), self._admit)
                    return
                waiter.set_result(None)
            self._passed += self.waiters.popleft()[1]


class Slots:
    """A semaphore whose size can change while it is in use."""

    def __init__(self, size: int, stage: Stage, name: str) -> None:
        self.size = size
        self.used = 0
        self._stage = stage
        self._name = name
        self.waiters: deque[asyncio.Future[None]] = deque()

    def try_acquire(self) -> bool:
        if self.used < self.size and not self.waiters:
            self.used += 1
            return True
        return False

    async def acquire(self) -> None:
        if self.try_acquire():
            return
        waiter = asyncio.get_running_loop().create_future()
        self.waiters.append(waiter)
        self._admit()
        try:
            with self._stage.held_by(self._name):
                await waiter
        except asyncio.CancelledError:
            if not waiter.cancelled():
                self.release()
            raise

    def release(self, count: int = 1) -> None:
        self.used -= count
        if self.waiters:
            self._admit()

    def _admit(self) -> None:
        while self.waiters and self.used < self.size:
            if not (waiter := self.waiters.popleft()).done():
                self.used += 1
                waiter.set_result(None)
