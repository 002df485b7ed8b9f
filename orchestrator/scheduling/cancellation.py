"""Cancels one rollout by its id, wherever it is waiting, without ending the task that serves it."""

import asyncio

from orchestrator.calls.gates import Slots
from orchestrator.calls.interrupt import Interrupt


class Cancellations:
    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._open: dict[str, Interrupt] = {}

    def open(self, rollout_id: str) -> Interrupt:
        """Enter what this returns, and call `close` however the block ends."""
        interrupt = self._open[rollout_id] = Interrupt(self._loop)
        return interrupt

    def close(self, rollout_id: str) -> bool:
        """Whether it was cancelled, also if the work ended first: the caller was told that it would be."""
        return self._open.pop(rollout_id, None) is None

    async def acquire(self, slots: Slots, rollout_id: str) -> bool:
        """Waits for a slot. False, and with no slot, if the rollout is cancelled meanwhile."""
        has_slot = False
        try:
            with self.open(rollout_id):
                await slots.acquire()
                has_slot = True
        finally:
            cancelled = self.close(rollout_id)
        if cancelled and has_slot:
            slots.release()
        return not cancelled

    def can_cancel(self, rollout_id: str) -> bool:
        return rollout_id in self._open

    def cancel(self, rollout_id: str) -> bool:
        interrupt = self._open.pop(rollout_id, None)
        if interrupt is not None:
            self._loop.call_soon(interrupt.fire)
        return interrupt is not None
