"""Cancels a block of code from outside without ending its task, as `asyncio.timeout` does.

Every call and every rollout needs one, and this one has no coroutine and no timer of its own.
"""

import asyncio


class Interrupt:
    """Use it with `with`, in the task that made it. It swallows its own cancellation and no other."""

    __slots__ = ("_earlier", "_task", "fired")

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        task = asyncio.current_task(loop)  # finding the loop would cost a system call
        assert task is not None
        self._task: asyncio.Task[object] | None = task
        self._earlier = task.cancelling()
        self.fired = False

    def fire(self) -> None:
        """From a callback of the event loop, when the task is sure to be waiting. Late calls do nothing."""
        if self._task is not None and not self.fired:
            self.fired = True
            self._task.cancel()

    def __enter__(self) -> "Interrupt":
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> bool:
        task, self._task = self._task, None
        if not self.fired or task is None:
            return False
        return task.uncancel() <= self._earlier and isinstance(error, asyncio.CancelledError)
