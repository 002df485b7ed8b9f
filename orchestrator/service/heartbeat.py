"""Tells `rollout serve` that a client is still running, also while its trainer blocks the event loop."""

import asyncio
import contextlib

from orchestrator.errors import ConfigError, Fault
from orchestrator.service import wire
from orchestrator.service.transport import Transport
from orchestrator.util import codec
from orchestrator.util.blocking import LoopThread
from orchestrator.util.concurrency import wait_for_event

EVERY_S = 1.0
_ANSWER_S = 2.0


class Heartbeat:
    """Beats on a thread of its own, over a `transport` that is not open yet. A beat may be lost."""

    def __init__(self, transport: Transport, name: str) -> None:
        self._transport, self._name = transport, name
        self.first_step: str | None = None
        self._closing = asyncio.Event()
        self._thread = LoopThread()
        self._beating = self._thread.submit(self._beat())

    async def aclose(self) -> None:
        """Says that the client has closed, so that the next one need not wait for its silence."""
        try:
            await self._thread.submit(self._stop())
            await self._beating
        finally:
            self._thread.close()

    async def _stop(self) -> None:
        self._closing.set()

    async def _beat(self) -> None:
        self._transport.open()
        async with contextlib.aclosing(self._transport):
            closing = False
            while not closing:
                closing = await wait_for_event(self._closing, EVERY_S)
                body = codec.dumps(wire.Heartbeat(self._name, self.first_step, closing))
                with contextlib.suppress(TimeoutError, ConfigError, Fault):
                    async with (
                        asyncio.timeout(_ANSWER_S),
                        self._transport.request("v1/heartbeat", body) as sent,
                    ):
                        await sent.read()
