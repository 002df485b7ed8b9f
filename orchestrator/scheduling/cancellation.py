"""Cancels one rollout by its id, wherever it is waiting, without ending the task that serves it."""

import asyncio
from types import TracebackType


class Cancellations:
    def __init__(self) -> None:
        self._scopes: dict[str, asyncio.Timeout] = {}

    def scope(self, rollout_id: str) -> "Scope":
        return Scope(self._scopes, rollout_id)

    def cancel(self, rollout_id: str) -> bool:
        deadline = self._scopes.pop(rollout_id, None)
        if deadline is not None:
            deadline.reschedule(0)
        return deadline is not None


class Scope:
    """A deadline that is never set until `cancel`, so it costs no timer. It swallows its own cancellation."""

    __slots__ = ("_deadline", "_name", "_scopes", "cancelled")

    def __init__(self, scopes: dict[str, asyncio.Timeout], name: str) -> None:
        self._scopes = scopes
        self._name = name
        self._deadline = asyncio.timeout(None)
        self.cancelled = False

    async def __aenter__(self) -> "Scope":
        self._scopes[self._name] = await self._deadline.__aenter__()
        return self

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> bool:
        # Also when the work ended before the cancellation could reach it: the caller was told it would.
        self.cancelled = self._scopes.pop(self._name, None) is None
        try:
            await self._deadline.__aexit__(kind, error, trace)
        except TimeoutError:
            return True
        return False
