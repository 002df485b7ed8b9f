"""Finds out that a model server has gone or restarted, with requests that cost no inference.

A server that is slow is alive. Only a failed connection, a proxy's word, or a later start time counts.
"""

import asyncio
import contextlib
import email.utils
import errno
import itertools
import re
import time
from collections.abc import Callable

import aiohttp
from yarl import URL

from orchestrator.errors import Fault
from orchestrator.policies.server_control import ServerAddress
from orchestrator.util import net

CHECK_EVERY_S = 1.0
START_TIME_EVERY = 5
"""In checks. The metrics are a long page."""
UNAVAILABLE_S = 2.0
"""How long a 503 or a network's fault must last. A proxy also sheds a burst of load with 503."""
_CLOSED = "closed"
_BY_THE_SERVER = (errno.ECONNREFUSED, errno.ECONNRESET, errno.EPIPE)
_OUR_OWN = (errno.EMFILE, errno.ENFILE, errno.ENOBUFS, errno.ENOMEM, errno.EADDRNOTAVAIL)
_THROTTLED_S = 30.0
# Longer than it may take to connect, so that a host that is gone is not taken for a slow one.
_ANSWER_S = net.CONNECT_TIMEOUT_S + 5
_START_TIME = re.compile(rb"\nprocess_start_time_seconds (\d+(?:\.\d+)?(?:e\+?\d+)?)\s")


class Liveness:
    """One server. It holds no connection between its methods, so they may run on any event loop."""

    def __init__(self, address: ServerAddress) -> None:
        self._address = address
        self._is_proxied = net.proxy_for(address.url) is not None
        self._keeps_connections = False
        self._has_start_time = True
        self._gap_s = CHECK_EVERY_S

    async def why_gone(self) -> str | None:
        """None if the server answers, with whatever status, or takes its time."""
        url, began = self._address.route("v1/models"), time.monotonic()
        for tries in itertools.count():
            try:
                if (answer := await self._get(url)) is None or answer.status not in (502, 503):
                    break
            except Fault as fault:
                # A single connection can break for any reason, and a network can fail for a moment.
                if tries and (fault.kind == _CLOSED or time.monotonic() - began >= UNAVAILABLE_S):
                    return str(fault)
                await asyncio.sleep(0 if fault.kind == _CLOSED else CHECK_EVERY_S / 4)
            else:
                if tries and (answer.status == 502 or time.monotonic() - began >= UNAVAILABLE_S):
                    return f"HTTP {answer.status} from {net.origin(url)}"
                await asyncio.sleep(CHECK_EVERY_S / 4 if answer.status == 503 else 0)
        return None

    async def until_restart(self, seen_at: float | None, on_alive: Callable[[float | None], object]) -> str:
        """For a server that has just answered. Returns the evidence that it may have restarted.

        `seen_at` is a time at which it had its weights, by its own clock. `on_alive` is called after the
        first check, and again if it can be given such a time only later.
        """
        for checks in itertools.count():
            times = None if checks % START_TIME_EVERY else await self._start_time()
            if times and seen_at is not None and times[0] > seen_at:
                break
            if times and seen_at is None:
                # Not just the start: behind a load balancer, each server has one of its own.
                on_alive(seen_at := max(times))
            elif not checks:
                on_alive(seen_at)
            due = time.monotonic() + self._gap_s
            if await self._connection_ends_within(self._gap_s) and (reason := await self.why_gone()):
                return reason
            await asyncio.sleep(due - time.monotonic())
            if reason := await self.why_gone():
                return reason
        return "its metrics give a later start time"

    async def _start_time(self) -> tuple[float, float] | None:
        """When the process started, and the time now. A server that does not tell is not asked again."""
        with contextlib.suppress(Fault, ValueError, OverflowError):  # the last two for an impossible date
            if self._has_start_time and (answer := await self._get(self._address.route("metrics"))):
                # Without vLLM's own metrics, the process may be a proxy's.
                if b"\nvllm:" in answer.body and (found := _START_TIME.search(answer.body)):
                    date = email.utils.parsedate_tz(answer.headers.get("Date", ""))
                    return float(found[1]), email.utils.mktime_tz(date) if date else 0
                self._has_start_time = answer.status in (429, 502, 503, 504)
        return None

    async def _get(self, url: URL) -> net.Response | None:
        """None if it is slow, or the fault is on our side. A new connection shows that the server listens."""
        try:
            async with (
                asyncio.timeout(_ANSWER_S) as deadline,
                net.client(str(url), self._address.headers) as http,
                http.get(url, allow_redirects=False) as answer,
            ):
                body = await net.read_body(answer)
        except net.TRANSPORT_ERRORS as error:
            number = getattr(error, "errno", None)
            proxy_is_away = isinstance(error, aiohttp.ClientProxyConnectionError)
            if deadline.expired() or number in _OUR_OWN or proxy_is_away:
                return None
            closed = number in _BY_THE_SERVER or isinstance(error, aiohttp.ServerDisconnectedError)
            raise Fault(str(net.transport_fault(error, url)), kind=_CLOSED if closed else "network") from None
        closes = "close" in answer.headers.get("Connection", "").lower()
        self._keeps_connections = answer.version == aiohttp.HttpVersion11 and not closes
        self._gap_s = _THROTTLED_S if answer.status == 429 else CHECK_EVERY_S
        return net.Response(answer.status, answer.headers, body)

    async def _connection_ends_within(self, seconds: float) -> bool:
        """A process that dies closes its connections, so even a restart between two checks is seen.

        An idle connection could block a server that keeps none, and TLS would log it as an error.
        """
        url = self._address.url
        if not self._keeps_connections or self._is_proxied or url.scheme != "http":
            return False
        with contextlib.suppress(OSError):
            async with asyncio.timeout(seconds) as deadline:
                reader, writer = await asyncio.open_connection(url.raw_host, url.port)
                with contextlib.closing(writer):
                    await reader.read(1)
        return not deadline.expired()
