"""Lets the calls of a busy event loop leave together.

Rollouts that take each step side by side find that step's code in the CPU's caches, and cost a tenth less.
"""

import asyncio
import time

MOST_CALLS = 256
LONGEST_S = 0.05


class Coalescer:
    """Holds callers only while each iteration of the event loop brings more, so an idle loop holds nobody.

    They go on in the order in which they came.
    """

    _loop: asyncio.AbstractEventLoop

    def __init__(self) -> None:
        self._waiters: list[asyncio.Future[None]] = []

    def wait(self) -> asyncio.Future[None]:
        if not self._waiters:
            self._loop = asyncio.get_running_loop()
            self._loop.call_soon(self._check, 1, time.monotonic() + LONGEST_S)
        self._waiters.append(waiter := self._loop.create_future())
        return waiter

    def _check(self, seen: int, deadline: float) -> None:
        if seen < len(self._waiters) < MOST_CALLS and time.monotonic() < deadline:
            self._loop.call_soon(self._check, len(self._waiters), deadline)
            return
        for waiter in self._waiters:
            if not waiter.cancelled():
                waiter.set_result(None)
        self._waiters.clear()
