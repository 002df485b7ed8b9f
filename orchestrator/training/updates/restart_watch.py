"""Watches replicas that cannot be asked for their version, so that a restart is seen without any call.

The watching has a thread of its own, since a trainer's code may block the engine's event loop for minutes.
"""

import asyncio
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from orchestrator.calls.replica_table import ReplicaState
from orchestrator.policies import liveness
from orchestrator.policies.liveness import Liveness
from orchestrator.training.updates.replica_set import ReplicaSet
from orchestrator.util.background import Background
from orchestrator.util.blocking import LoopThread
from orchestrator.util.concurrency import cancel_all

FIRST_CHECK_S = 0.25
"""How long an update waits for the first check. A slower one goes on by itself."""
RESTORED_CHECK_S = 5.0


@dataclass(eq=False)
class _Watch:
    state: ReplicaState
    answered: asyncio.Future[bool]
    """Whether it was there at the first check."""
    task: asyncio.Task[None] | None = None


class RestartWatch:
    """Calls `on_restart` for a replica that serves, once it is no longer sure to have its version."""

    def __init__(
        self,
        replicas: ReplicaSet,
        background: Background,
        on_restart: Callable[[ReplicaState, str], None],
        on_seen: Callable[[], None],
    ) -> None:
        self._replicas, self._background = replicas, background
        self._on_restart, self._on_seen = on_restart, on_seen
        self._servers: dict[str, Liveness] = {}
        self._watches: dict[str, _Watch] = {}
        self._thread: LoopThread | None = None

    async def given_version(self, states: Sequence[ReplicaState]) -> None:
        """The trainer has just said that these have its weights, so what was seen of them is out of date."""
        for state in states:
            self._replicas.seen_at.pop(state.name, None)
        new = (s for s in self._replicas.states if s.url not in self._watches and s not in states)
        await self._start([*states, *new], updated=True)

    async def restored(self, states: Sequence[ReplicaState]) -> None:
        """These had their version when an earlier process last saw them."""
        await self._start(states, updated=False)

    def prune(self) -> None:
        for url, watch in [*self._watches.items()]:
            if watch.state.status != "serving":
                self._stop(url)

    async def aclose(self) -> None:
        await cancel_all(*(watch.task for watch in self._watches.values() if watch.task))
        thread, self._thread = self._thread, None
        if thread is not None:
            thread.close()

    async def _start(self, states: Sequence[ReplicaState], *, updated: bool) -> None:
        table, watches = self._replicas.table, []
        for state in states:
            self._stop(state.url)
            if state.status == "serving" and not table.server and table.would_hide_a_restart(state.version):
                watches.append(_Watch(state, asyncio.get_running_loop().create_future()))
        for watch in watches:
            state = watch.state
            if state.url not in self._servers:
                self._servers[state.url] = Liveness(self._replicas.address(state))
            self._thread = self._thread or LoopThread()
            self._watches[state.url] = watch
            watch.task = self._background.start(self._watch(watch, watches, updated=updated))
        if watches:
            wait_s = FIRST_CHECK_S if updated else RESTORED_CHECK_S
            await asyncio.wait([watch.answered for watch in watches], timeout=wait_s)

    def _stop(self, url: str) -> None:
        if (watch := self._watches.pop(url, None)) and watch.task:
            watch.task.cancel()
            _settle(watch.answered, False)

    async def _watch(self, watch: _Watch, together: list[_Watch], *, updated: bool) -> None:
        """One that is away at an update is starting with its weights, unless the others took part in it."""
        assert self._thread is not None
        restart = self._thread.submit(self._until_restart(watch, asyncio.get_running_loop(), updated=updated))
        try:
            if updated and not await asyncio.shield(watch.answered):
                for other in (w for w in together if w.state.endpoints == watch.state.endpoints):
                    if await asyncio.shield(other.answered):
                        self._on_restart(watch.state, "it was away while the others were updated")
                        return
            self._on_restart(watch.state, f"it may have restarted: {await restart}")
        finally:
            restart.cancel()
            _settle(watch.answered, False)

    async def _until_restart(self, watch: _Watch, loop: asyncio.AbstractEventLoop, *, updated: bool) -> str:
        """Runs on the thread, and tells `loop` what it learns."""
        server = self._servers[watch.state.url]
        while reason := await server.why_gone():
            if not updated:
                return reason
            loop.call_soon_threadsafe(_settle, watch.answered, False)
            await asyncio.sleep(liveness.CHECK_EVERY_S / 4)
        seen_at = self._replicas.seen_at.get(watch.state.name)
        return await server.until_restart(
            seen_at, lambda at: loop.call_soon_threadsafe(self._alive, watch, at)
        )

    def _alive(self, watch: _Watch, seen_at: float | None) -> None:
        _settle(watch.answered, True)
        if seen_at is not None and self._watches.get(watch.state.url) is watch:
            self._replicas.seen_at[watch.state.name] = seen_at
            self._on_seen()


def _settle(answered: asyncio.Future[bool], value: bool) -> None:
    if not answered.done():
        answered.set_result(value)
