"""What a trainer does around a weight update: pause and resume, or drain replicas and add them again."""

import asyncio
import contextlib
import functools
import time
from collections.abc import Awaitable, Callable

from orchestrator.calls.replica_table import ReplicaState
from orchestrator.errors import ConfigError, Fault, StopRun
from orchestrator.ledger.writer import Ledger
from orchestrator.scheduling.components import Components
from orchestrator.training.updates.replica_set import ReplicaSet
from orchestrator.training.updates.restart_watch import RestartWatch
from orchestrator.training.updates.server_pause import ServerPause
from orchestrator.util.background import Background
from orchestrator.util.concurrency import cancel_all, uninterrupted

REVIEW_EVERY_S = 1.0
# Draining is worth a word once it has cost this share of the steps, and this long in all.
COSTLY_SHARE = 0.2
COSTLY_S = 5.0


class WeightUpdates:
    """Keeps each replica's version in step with the one that the trainer has stated at the version gate.

    A new version is taken to be on every replica that is not drained. But if the trainer has given it to
    single replicas, with no pause, then only those have it.
    """

    def __init__(self, components: Components, ledger: Ledger, background: Background) -> None:
        self._gate, self._telemetry = components.version_gate, components.telemetry
        self._background = background
        self.replicas = replicas = ReplicaSet(components, ledger)
        self.at_server = replicas.table.server is not None
        self._servers = ServerPause(replicas, self._gate, self._telemetry) if self.at_server else None
        self._watch = RestartWatch(replicas, background, self._restarted, self._save_soon)
        self._unreported: set[ReplicaState] = set()
        self._lock = asyncio.Lock()
        self._loaded = self._resumed_once = self._paused_at_servers = False
        self._reviewer: asyncio.Task[None] | None = None
        self._first_pause_at: float | None = None
        self._drained_s = 0.0
        self._advised = not replicas.policies
        self._gate.on_doubt = self._doubted

    async def restore(self, *, paused: bool) -> None:
        """For a server that has restarted under a trainer that has not."""
        await self.replicas.load(whole=True)
        self._loaded = True
        for state in self.replicas.states:
            state.frozen = self.at_server
        if paused:
            self._hold()
        await self._watch.restored(self.replicas.states)

    async def pause(self) -> None:
        self._hold()
        if self._servers is not None:
            await self._alone(self._pause_servers)
            return
        began = time.monotonic()
        try:
            await self._gate.quiet()
        finally:
            self._count_drain(began)

    async def resume(self, *, with_version: bool) -> None:
        """If it raises, the pause goes on."""
        self._watch_for_restarts()
        if self.replicas.published:
            await self._alone(functools.partial(self._resume, with_version))
        else:
            self._release()

    async def follow(self) -> None:
        """Before work starts. Passes on a version that was stated without a pause."""
        self._watch_for_restarts()
        is_due = self.replicas.applied != self._gate.version or not self._resumed_once
        if is_due and self.replicas.published and not self._gate.paused:
            await self._alone(self._apply_unless_paused)

    def report_restarts(self) -> None:
        """When work begins, and the trainer has stated its version for it."""
        while self._unreported:
            if (state := self._unreported.pop()).status == "stale":
                self._telemetry.log.warning(f"replica {state.name} is stale", reason=state.reason)

    async def add(self, url: str, version: int | None, variant: str | None) -> None:
        async def work() -> None:
            current = self._gate.version
            if current is not None and version is None:
                raise ConfigError("give the `policy_version` of the weights that the replica has")
            if current is not None and version is not None and version < current:
                raise ConfigError(f"the policy is at version {current}. Load that into the replica first.")
            state = self.replicas.known(url) or self.replicas.new(url, variant)
            self.replicas.start_routing()
            if self._servers is not None:
                try:
                    await self._servers.give_version(state, version)
                except Fault as fault:
                    said = f"{state.name} was not added: {self._telemetry.message(fault)}"
                    raise StopRun(said, kind=fault.kind) from None
            state.serve(version)
            await self._watch.given_version([state])
            await self._share()

        await self._alone(work)

    async def drain(self, url: str, wait_s: float | None = None) -> bool:
        """Returns once the replica has no call in flight, or with False after `wait_s`."""
        state = self.replicas.find(url)

        async def work() -> None:
            if self.at_server and self._gate.paused:
                raise ConfigError("the replica's calls are paused, so they cannot end. Call `resume` first.")
            for endpoint in state.endpoints if state.status == "serving" else ():
                if all(s is state or s.status != "serving" for s in self.replicas.table.of(endpoint)):
                    raise ConfigError(f"{state.name} is the last replica that serves. Add another first.")
            self.replicas.start_routing()
            state.status, state.reason = "drained", None
            await self._share()

        if state.status in ("serving", "stale"):
            await self._alone(work)
        try:
            async with asyncio.timeout(wait_s):
                await self._gate.drained(state.url)
        except TimeoutError:
            return False
        return True

    async def remove(self, url: str, wait_s: float | None = None) -> bool:
        state = self.replicas.find(url)

        async def work() -> None:
            if state.status == "drained":  # or it was added again meanwhile
                state.status = "removed"
                await self._share()
                await self.replicas.close_control(state.url)

        if drained := await self.drain(url, wait_s):
            await self._alone(work)
        return drained

    async def aclose(self) -> None:
        """After the last model call has ended. Nobody else would resume the servers."""
        await self._watch.aclose()
        if self._reviewer is not None:
            await cancel_all(self._reviewer)
        async with self._lock, contextlib.aclosing(self.replicas):
            if self._loaded and self._servers is None:
                await self._save()
            if self._servers is not None and self._loaded:
                await self._servers.leave()

    async def _alone(self, work: Callable[[], Awaitable[None]]) -> None:
        """One change at a time, and each to its end, or some servers would be left paused."""

        async def whole() -> None:
            if not self._loaded:
                await self.replicas.load(whole=False)
                self._loaded = True
                for state in self.replicas.states if self.at_server else ():
                    state.frozen = True  # as a process that crashed may have left it
            await work()

        async with self._lock:
            try:
                await uninterrupted(whole())
            finally:
                self._watch.prune()
                self._review_soon()

    def _hold(self) -> None:
        self._telemetry.training.set_paused(True)
        self._gate.hold()

    def _release(self) -> None:
        self._telemetry.training.set_paused(False)
        self._gate.resume()

    def _watch_for_restarts(self) -> None:
        """Past version 0, even a job's only server can come back from an outage with old weights."""
        if self._gate.version and self.replicas.policies:
            self.replicas.start_routing()

    async def _share(self) -> None:
        self.replicas.publish()
        await self.replicas.save()

    async def _pause_servers(self) -> None:
        assert self._servers is not None
        if not self._paused_at_servers:
            self._hold()  # a resume may have ended while this waited for its turn
            try:
                await self._servers.pause()
            except StopRun:
                self._release()
                raise
            self._paused_at_servers = True

    async def _resume(self, with_version: bool) -> None:
        self._paused_at_servers = False
        # Without labels to compare, only the trainer's word can say that the pause was for loading weights.
        loaded = self.at_server or with_version or self._gate.version != self.replicas.applied
        await self._apply(after_pause=self._gate.paused and loaded)
        self._release()
        await self.replicas.save()

    async def _apply_unless_paused(self) -> None:
        if not self._gate.paused:
            await self._apply(after_pause=False)
            await self.replicas.save()

    async def _apply(self, *, after_pause: bool) -> None:
        version, updated = self._gate.version, []
        if version is not None and (after_pause or version != self.replicas.applied):
            updated = self._updated(version, after_pause=after_pause)
            if self._servers is not None:
                await self._servers.state_version(version, updated, after_pause=after_pause)
            else:
                for state in updated:
                    state.serve(version)
            for state in self.replicas.states:
                if state.status == "serving" and state.version != version:
                    state.status, state.reason = "stale", f"it was not given the version {version}"
                    self._telemetry.log.warning(f"replica {state.name} is stale", reason=state.reason)
            self.replicas.publish()
        if self._servers is not None:
            await self._servers.resume()
        self.replicas.applied, self._resumed_once = version, True
        await self._watch.given_version(updated)

    def _updated(self, version: int, *, after_pause: bool) -> list[ReplicaState]:
        """The replicas that the trainer has loaded these weights into."""
        states = [state for state in self.replicas.states if state.status != "drained"]
        serving = [state for state in states if state.status == "serving"]
        if after_pause:
            return [s for s in states if not self.at_server or s.paused_with is not None or s in serving]
        given = [state for state in serving if state.version == version]
        if given and self.replicas.applied is not None and not self.replicas.table.model_names:
            return given
        return serving if self.at_server else states

    def _doubted(self, state: ReplicaState, _: int) -> None:
        self._telemetry.log.warning(f"replica {state.name} is stale", reason=state.reason)
        self.replicas.publish()
        self._save_soon()
        self._review_soon()

    def _restarted(self, state: ReplicaState, reason: str) -> None:
        """A trainer may restart a server to update it. So this is reported only if no new version follows."""
        if state.status == "serving":
            state.doubt(self._telemetry.secrets.mask(reason))
            self._unreported.add(state)
            self.replicas.publish()
            self._save_soon()

    def _save_soon(self) -> None:
        self._background.start(self._save())

    async def _save(self) -> None:
        with contextlib.suppress(Fault):  # the writer reports a ledger that has failed
            await self.replicas.save()

    def _unsettled(self) -> list[ReplicaState]:
        return [state for state in self.replicas.states if state.status == "stale"]

    def _review_soon(self) -> None:
        if self.at_server and self._unsettled() and (self._reviewer is None or self._reviewer.done()):
            self._reviewer = self._background.start(self._review())

    async def _review(self) -> None:
        assert self._servers is not None
        while states := self._unsettled():
            await self._save()
            await asyncio.sleep(REVIEW_EVERY_S)
            await asyncio.gather(
                *(self._servers.review(s, self._lock) for s in states if s.status == "stale")
            )

    def _count_drain(self, began: float) -> None:
        now = time.monotonic()
        self._first_pause_at = self._first_pause_at or began
        self._drained_s += now - began
        share = self._drained_s / max(now - self._first_pause_at, 1e-9)
        # The first pause has no step to be compared with.
        if not self._advised and self._drained_s > COSTLY_S and COSTLY_SHARE < share < 0.999:
            self._advised = True
            self._telemetry.log.warning(
                f"`pause` has spent {share:.0%} of the training waiting for calls in flight. With vLLM or "
                "SGLang, set training.pause to vllm or sglang, and it returns at once"
            )
