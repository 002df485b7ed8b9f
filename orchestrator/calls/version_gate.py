"""The policy's version as the trainer states it, and the pause around a weight update."""

import asyncio
from collections import Counter
from collections.abc import Callable

from orchestrator.calls.pause_clock import PauseClock
from orchestrator.calls.replica_table import ReplicaState, ReplicaTable
from orchestrator.telemetry.stats import Stage


class PolicyVersionGate:
    """Holds model calls during a weight update, and tells the trainer when none is left in flight.

    It also carries the table of replicas to the policies, and their doubts about a replica back.
    """

    def __init__(self, clock: PauseClock | None = None) -> None:
        self.clock = clock or PauseClock()
        self.table = ReplicaTable()
        self.on_table: list[Callable[[], None]] = []
        self.on_doubt: Callable[[ReplicaState, int], None] = lambda state, doubts: None
        self._load: Counter[str] = Counter()
        self._direct = 0
        """Calls in flight that began before there was a table, and so are in no replica's load."""
        self._load_fell = asyncio.Event()
        self.version: int | None = None
        self.paused = False
        self._resumed = asyncio.Event()
        self._in_flight = 0
        self._quiet = asyncio.Event()

    def set_version(self, version: int | None) -> None:
        self.version = version

    def set_table(self, table: ReplicaTable) -> None:
        self.table = table
        for follow in self.on_table:
            follow()
        self._load_fell.set()

    def doubt(self, url: str, doubts: int, reason: str) -> None:
        """A replica may have lost its weights. `doubts` is its count from before the call that showed it."""
        state = self.table.replicas[url]
        if (state.status, state.doubts) == ("serving", doubts):
            state.doubt(reason)
            self.on_doubt(state, doubts)

    async def drained(self, url: str | None) -> None:
        """Until every process has the table, and none has a call in flight on this replica."""
        while url and (self._load[url] or self._direct) and self.table.replicas[url].status == "drained":
            self._load_fell.clear()
            await self._load_fell.wait()

    def change_load(self, url: str, calls: int) -> None:
        self._load[url] += calls
        if not self._load[url]:
            self._load_fell.set()

    async def pause(self) -> None:
        """Hold new model calls, and return once none is in flight."""
        self.hold()
        await self.quiet()

    def hold(self) -> None:
        self.paused = True
        self._resumed.clear()
        if self.table.server:
            self.clock.stop()

    async def quiet(self) -> None:
        """Until no call is in flight, or the pause is over."""
        while self._in_flight and self.paused:
            self._quiet.clear()
            await self._quiet.wait()

    def resume(self) -> None:
        self.paused = False
        self.clock.start()
        self._resumed.set()
        self._quiet.set()

    async def passable(self, stage: Stage) -> None:
        with stage.held_by("paused"):
            while self.paused:
                await self._resumed.wait()

    def call_began(self) -> bool:
        """Returns what to give to `call_ended`."""
        self._in_flight += 1
        self._direct += (direct := not self.table.replicas)
        return direct

    def call_ended(self, direct: bool) -> None:
        self._in_flight -= 1
        self._direct -= direct
        if direct and not self._direct:
            self._load_fell.set()
        if self.paused and not self._in_flight:
            self._quiet.set()
