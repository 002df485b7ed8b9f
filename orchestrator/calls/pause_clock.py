"""A clock for deadlines that stands still while the model's servers are paused with calls in flight."""

import asyncio
import itertools
import time
from collections.abc import Callable

from msgspec import Struct

from orchestrator.telemetry.activity import Cause


class PauseClock:
    def __init__(self) -> None:
        self._paused_s = 0.0
        self._stopped_at: float | None = None
        self._queues: dict[float, _TimerQueue] = {}
        """By the length of their timers."""
        self._overdue: set[_TimerQueue] = set()

    def now(self) -> float:
        return (time.monotonic() if self._stopped_at is None else self._stopped_at) - self._paused_s

    def explain(self) -> Cause:
        return Cause(limit=None if self._stopped_at is None else "paused")

    def stop(self) -> None:
        if self._stopped_at is None:
            self._stopped_at = time.monotonic()

    def start(self) -> None:
        if self._stopped_at is not None:
            self._paused_s += time.monotonic() - self._stopped_at
            self._stopped_at = None
            while self._overdue:
                self._overdue.pop().arm()

    def call_later(self, seconds: float, callback: Callable[[], None]) -> "Timer":
        if (queue := self._queues.get(seconds)) is None:
            queue = self._queues[seconds] = _TimerQueue(self, seconds)
        queue.timers[timer := Timer(queue, self.now() + seconds, callback)] = None
        return timer


class Timer(Struct, eq=False):
    queue: "_TimerQueue"
    due: float
    callback: Callable[[], None]

    def cancel(self) -> None:
        timers = self.queue.timers
        if self in timers:
            del timers[self]
            if not timers:
                self.queue.close()


class _TimerQueue:
    """Timers of one length come due in the order in which they were set, so they share one of the loop's.

    That one runs as if there were no pause, and is set again if there has been one.
    """

    def __init__(self, clock: PauseClock, seconds: float) -> None:
        self._clock, self._seconds = clock, seconds
        self.timers: dict[Timer, None] = {}
        self._handle = asyncio.get_running_loop().call_later(seconds, self._check)

    def arm(self) -> None:
        left = next(iter(self.timers)).due - self._clock.now()
        self._handle = asyncio.get_running_loop().call_later(left, self._check)

    def close(self) -> None:
        self._handle.cancel()
        self._clock._overdue.discard(self)
        del self._clock._queues[self._seconds]

    def _check(self) -> None:
        if self._clock._stopped_at is not None:
            self._clock._overdue.add(self)
            return
        now = self._clock.now()
        for timer in list(itertools.takewhile(lambda timer: timer.due <= now, self.timers)):
            timer.cancel()
            timer.callback()
        if self.timers:
            self.arm()
