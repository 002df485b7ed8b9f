"""The one connection to an RLlink server.

EPISODES_AND_GET_STATE is never used: after it the server reads nothing until it has trained, so one short
batch would hang it until it is restarted. Asking until the weights change does the same without that risk.
"""

import asyncio
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from orchestrator.calls.resources import Resources
from orchestrator.errors import Fault, RetryLater, StopRun
from orchestrator.rllib import frames, spool, streams, trainer_config
from orchestrator.rllib.config import RLlinkConfig
from orchestrator.util.concurrency import cancel_all

BACKLOG_BATCHES = 4
"""Actions are held once this many batches wait to be sent."""
# The server's time to read a message grows with the square of its size.
MESSAGE_BYTES = 8 * 2**20
FIRST_POLL_S, LONGEST_POLL_S = 0.02, 0.5
# A server that has a client lets another connect, and never answers it. That should not take long to say.
GREETING_S = 30.0

_PING = frames.frame("PING")
_SETTLED = {"resend": "sent again", "drop": "dropped"}


@dataclass
class PackedEpisode:
    packed: bytes
    steps: int
    file: Path | None


class Link:
    """Sends episodes and fetches weights in the background.

    The server neither drops a repeated episode nor says which it has. So only the user can settle those
    that were sent whole and not acknowledged.
    """

    def __init__(self, config: RLlinkConfig, resources: Resources) -> None:
        self._config = config
        self._log = resources.telemetry.log.bind(stage="policy")
        self._background = resources.background
        self.name = f"the RLlink server at {streams.address(config.host, config.port)}"
        self.weights: frames.Weights = {}
        self.version: int | None = None
        self.activations: list[tuple[str, str]] = []
        """Those of the trainer that the weights came from, if it is asked for them."""
        self._asks_config = config.check_activations and config.target is None
        self._has_config = False
        self._streams: streams.Streams | None = None
        self._task: asyncio.Task[Fault | None] | None = None
        self._stop_reason: StopRun | None = None
        self._unsent: deque[PackedEpisode] = deque()
        self._unsettled = 0
        self._unsent_steps = 0
        self._fetched_at = 0.0
        # Counted, since a fetch that was under way before a request does not meet it.
        self._requests, self._requests_met = 1, 0
        self._updating = False
        self._sending = False
        self._closing = False

    def request_weights(self) -> None:
        """Fetch the weights before the next action."""
        self._requests += 1

    def report(self, episode: bytes, steps: int, file: Path | None) -> None:
        """The `file` that holds the episode is deleted once it has been sent."""
        self._unsent.append(PackedEpisode(episode, steps, file))
        self._unsent_steps += steps
        if self._unsent_steps >= self._config.batch_steps and not self._closing:
            self._working()

    def unacknowledged(self, episodes: list[PackedEpisode]) -> None:
        """The trainer may or may not have these."""
        if (choice := self._config.unacknowledged) == "stop":
            self._unsettled += len(episodes)
            return
        self._note(len(episodes), f"were not acknowledged, and are {_SETTLED[choice]}")
        for episode in episodes:
            if choice == "resend":
                file = episode.file and spool.mark(episode.file, sent=False)
                self.report(episode.packed, episode.steps, file)
            elif episode.file:
                episode.file.unlink(missing_ok=True)

    async def ready(self) -> None:
        """Wait until `weights` may be acted on. A fault of the background work is raised here."""
        fault: Fault | None = self._stop_reason
        while fault is None and not self._unsettled and self._holds_actions():
            fault = await asyncio.shield(self._working())
        if self._unsettled:
            raise StopRun(self._unsettled_problem(), kind="unacknowledged")
        if fault is not None:
            self._stop_reason = None
            raise fault
        if self._stale():
            self._working()

    async def aclose(self) -> None:
        """Send what is left, even if it is less than a batch."""
        self._closing = True
        try:
            if self._task is not None:
                if not self._unsent and not self._sending:
                    await cancel_all(self._task)
                else:
                    await self._task
            if self._unsent:
                await self._send_batch()
        finally:
            self._disconnect()
            self._note(len(self._unsent), "were not sent. The same command sends them")
            self._note(self._unsettled, "were not acknowledged. They are kept for policy.unacknowledged")

    def _holds_actions(self) -> bool:
        most = self._config.batch_steps * (1 if self._config.wait_for_update else BACKLOG_BATCHES)
        return self._updating or self._requests > self._requests_met or self._unsent_steps >= most

    def _stale(self) -> bool:
        interval = self._config.refresh_s
        return interval is not None and time.monotonic() - self._fetched_at >= interval

    def _working(self) -> asyncio.Task[Fault | None]:
        if self._task is None or self._task.done():
            self._task = self._background.start(self._work_until_fault())
        return self._task

    async def _work_until_fault(self) -> Fault | None:
        try:
            await self._work()
        except Fault as fault:
            # Kept, since nobody may be waiting. The next action would meet any other fault by itself.
            if isinstance(fault, StopRun):
                self._stop_reason = fault
            return fault
        return None

    async def _work(self) -> None:
        config = self._config
        if self._stale():
            await self._fetch()
        while not self._closing:
            if self._requests > self._requests_met:
                await self._fetch()
            elif self._unsent_steps >= config.batch_steps:
                self._updating = config.wait_for_update
                try:
                    await self._send_batch()
                    if config.wait_for_update:
                        await self._await_update()
                finally:
                    self._updating = False
            else:
                return

    async def _await_update(self) -> None:
        config, began, gap = self._config, time.monotonic(), FIRST_POLL_S
        while not self._closing and not await self._fetch():
            if time.monotonic() - began >= config.timeout_s:
                raise StopRun(
                    f"{self.name} took a batch, but had no new weights after {config.timeout_s:g} s. Set "
                    f"batch_steps ({config.batch_steps:,}) to its train_batch_size_per_learner, or raise "
                    "timeout_s.",
                    kind="no_update",
                )
            await asyncio.sleep(gap)
            gap = min(1.5 * gap, LONGEST_POLL_S)

    async def _fetch(self) -> bool:
        """Whether the weights changed. Their number cannot tell: it stays 0 through the first update."""
        requests = self._requests
        if self._asks_config and not self._has_config:
            await self._fetch_config()
        message = await self._ask(frames.frame("GET_STATE"), "SET_STATE")
        try:
            weights, self.version = frames.state_in(message)
        except ValueError as error:
            raise self._not_rllink(error) from None
        self._fetched_at, self._requests_met = time.monotonic(), requests
        old = self.weights
        if weights.keys() == old.keys() and all(np.array_equal(weights[key], old[key]) for key in old):
            return False
        self.weights = weights
        return True

    async def _fetch_config(self) -> None:
        advice = "set check_activations: false, with the trainer's activation and head_activation"
        await self._ask(_PING, "PONG")  # so that silence from here on is due to the config
        try:
            seconds = min(self._config.timeout_s, GREETING_S)
            message = await self._exchange(frames.frame("GET_CONFIG"), "SET_CONFIG", seconds)
            activations = trainer_config.activations_in(message.get("config"))
        except ValueError as error:
            problem = f"cannot read the config of {self.name}: {error}. To do without it, {advice}"
            raise StopRun(problem, kind="bad_reply") from None
        except RetryLater as fault:
            if fault.kind != "timeout":
                raise
            raise StopRun(
                f"{self.name} fell silent when asked for its config. It does so if the config cannot be "
                f"pickled, as with a lambda in it. Restart the trainer, and either remove that or {advice}",
                kind="no_config",
            ) from None
        if activations != self.activations:
            self.weights = dict(self.weights)  # so that the network is built and checked again
        self.activations, self._has_config = activations, True

    async def _send_batch(self) -> None:
        await self._ask(_PING, "PONG")  # finding the connection dead now costs no episode
        left = len(self._unsent)
        while left:
            episodes, size = list[PackedEpisode](), 0
            while left and (not episodes or size + len(self._unsent[0].packed) <= MESSAGE_BYTES):
                episodes.append(episode := self._unsent.popleft())
                size, left = size + len(episode.packed), left - 1
                self._unsent_steps -= episode.steps
            await self._send(episodes)

    async def _send(self, episodes: list[PackedEpisode]) -> None:
        """The server discards a message that lacks its last byte. Until then it is safe to send again."""
        may_have_them = False

        def before_last_byte() -> None:
            nonlocal may_have_them
            for episode in episodes:
                episode.file = episode.file and spool.mark(episode.file, sent=True)
            may_have_them = True

        message = frames.frame("EPISODES", episodes=[msgspec.Raw(episode.packed) for episode in episodes])
        self._sending = True
        try:
            # Episodes get no answer. That a later message gets one shows that they were read.
            await self._exchange(message, "PONG", self._config.timeout_s, before_last_byte)
        except BaseException:
            if may_have_them:
                self.unacknowledged(episodes)
            else:
                self._unsent.extendleft(reversed(episodes))
                self._unsent_steps += sum(episode.steps for episode in episodes)
            raise
        finally:
            self._sending = False
        for episode in episodes:
            if episode.file:
                episode.file.unlink(missing_ok=True)

    async def _ask(self, request: bytes, answer: str) -> dict[str, Any]:
        config = self._config
        if self._streams is None:
            self._streams = await streams.connect(config.host, config.port)
            self._streams[1].transport.set_write_buffer_limits(0)  # `drain` then waits for every byte
            await self._exchange(_PING, "PONG", min(config.timeout_s, GREETING_S))
        return await self._exchange(request, answer, config.timeout_s)

    async def _exchange(
        self,
        request: bytes,
        answer: str,
        timeout_s: float,
        before_last_byte: Callable[[], None] | None = None,
    ) -> dict[str, Any]:
        """With `before_last_byte`, the request gets no answer of its own, and a PING follows it."""
        assert self._streams is not None
        reader, writer = self._streams
        deadline = asyncio.timeout(timeout_s)
        try:
            async with deadline:
                if writer.is_closing():
                    raise ConnectionResetError
                if before_last_byte is not None:
                    writer.write(request[:-1])
                    await writer.drain()
                    if writer.is_closing() or reader.at_eof():
                        raise ConnectionResetError
                    before_last_byte()
                    request = request[-1:] + _PING
                writer.write(request)
                return await frames.read(reader, answer)
        except BaseException as error:
            self._disconnect()  # answers carry no id, so a late one would be taken for the next
            if deadline.expired():
                problem = f"no answer from {self.name} within {timeout_s:g} s. It serves one client at a time"
                raise RetryLater(problem, kind="timeout") from None
            if isinstance(error, OSError | EOFError):
                raise RetryLater(f"the connection to {self.name} broke", kind="connection") from None
            if isinstance(error, ValueError):
                raise self._not_rllink(error) from None
            raise

    def _disconnect(self) -> None:
        connection, self._streams = self._streams, None
        if connection is not None:
            connection[1].transport.abort()
        self._has_config = False  # whoever answers next may be another trainer
        self.request_weights()

    def _not_rllink(self, error: ValueError) -> StopRun:
        advice = "It must be Ray 2.49 or later."
        return StopRun(f"{self.name} cannot be used: {error}. {advice}", kind="bad_reply")

    def _unsettled_problem(self) -> str:
        return (
            f"{self._unsettled:,} episodes were sent to {self.name} and not acknowledged, and RLlink cannot "
            "tell whether the trainer has them. Set policy.unacknowledged to `resend` if it has restarted "
            "since, or to `drop` if it must not learn from any twice"
        )

    def _note(self, count: int, how: str) -> None:
        if count:
            self._log.warning(f"episodes for the trainer {how}", episodes=count)
