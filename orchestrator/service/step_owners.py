"""Tells a restarted trainer's `Client` from a second one that runs beside it.

Clients count their default steps alike, so both would ask for the same batches. Only heartbeats differ.
"""

import asyncio
import time
from collections import deque
from typing import TypeVar

from orchestrator.training.requests.keys import KeyInUse
from orchestrator.util.concurrency import wait_for_event

V = TypeVar("V")

SILENCE_S = 5.0
"""After which a client is taken to have crashed."""
_REMEMBERED = 1000
_TWO_CLIENTS = (
    "two clients are collecting with default steps, and so would get the same batches. Have each pass its "
    "own `step`, or the same `step` if they should share a batch. If one replaces the other, end that first."
)


class StepOwners:
    """A default step belongs to the client that asked for it, until that client closes or falls silent."""

    def __init__(self) -> None:
        self._started = time.monotonic()
        self._owners: dict[str, str] = {}
        self._heard: dict[str, float] = {}
        self._asked: dict[str, float] = {}
        """When each client that waits for another's fate began to."""
        self._closed: deque[str] = deque(maxlen=_REMEMBERED)
        self._replaced: deque[str] = deque(maxlen=_REMEMBERED)
        self._news = asyncio.Event()

    def hear(self, client: str, first_step: str | None = None, *, closing: bool = False) -> None:
        """`first_step` tells a server that has restarted what the client owns."""
        _remember(self._heard, client, time.monotonic())
        if first_step is not None and first_step not in self._owners:
            _remember(self._owners, first_step, client)
        if closing and client not in self._closed:
            self._closed.append(client)
        elif not closing and client in self._closed:  # it was opened again
            self._closed.remove(client)
        self._news.set()

    async def take(self, step: str, client: str, pausing: str | None, wait_s: float) -> bool:
        """False if it is not known within `wait_s` whether the step's owner and `pausing` are gone."""
        if client in self._replaced:  # it was silent for a while, and not gone
            raise KeyInUse(_TWO_CLIENTS)
        self.hear(client)
        deadline = time.monotonic() + wait_s
        _remember(self._asked, client, asked := self._asked.get(client, time.monotonic()))
        while True:
            others = {name for name in (self._owners.get(step), pausing) if name and name != client}
            running = others.difference(self._closed)
            if any(self._heard.get(name, asked) > asked for name in running):
                self._asked.pop(client, None)
                raise KeyInUse(_TWO_CLIENTS)
            last = [self._heard.get(name, self._started) for name in running]
            if not last or (gone_at := max(last) + SILENCE_S) <= time.monotonic():
                break
            if (now := time.monotonic()) >= deadline:
                return False
            self._news.clear()
            await wait_for_event(self._news, min(gone_at, deadline) - now)
        self._asked.pop(client, None)
        self._replaced.extend(name for name in others if name not in self._replaced)
        _remember(self._owners, step, client)
        return True


def _remember(latest: dict[str, V], key: str, value: V) -> None:
    latest.pop(key, None)
    latest[key] = value
    if len(latest) > _REMEMBERED:
        del latest[next(iter(latest))]
