"""A worker's proxies for what the coordinator owns: endpoints' limits, session slots and leased sessions."""

import asyncio
import itertools
import pickle
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

from msgspec import Struct

from orchestrator.calls.resources import Resources
from orchestrator.environments.base import Environment, EnvironmentSection, Session
from orchestrator.environments.pool import SessionPool
from orchestrator.environments.python import NeverCreated
from orchestrator.errors import Fault, RetryLater
from orchestrator.executors import wire
from orchestrator.telemetry import activity
from orchestrator.telemetry.stats import Stage
from orchestrator.types import Reply, Step, Task
from orchestrator.util.concurrency import wait_for_event

_TRIM_POLL_S = 0.02
# How long a worker whose constructor fails waits to hear that it has worked in another.
_OTHERS_OPEN_WITHIN_S = 2.0


class Coordinator:
    """A worker's requests to the coordinator. Nothing that is granted is lost to a cancellation."""

    def __init__(self, send: Callable[[Struct], None]) -> None:
        self.send = send
        self._numbers = itertools.count()
        self._asked: dict[int, tuple[asyncio.Future[wire.Answer], Callable[[Any], None] | None]] = {}

    async def ask(self, request: wire.Request, undo: Callable[[Any], None] | None = None) -> Any:
        """`undo` gives back what is granted to a caller that was cancelled meanwhile."""
        number, future = next(self._numbers), asyncio.get_running_loop().create_future()
        self._asked[number] = (future, undo)
        self.send(wire.Ask(number, request, activity.own().number))
        try:
            answer = await future
        except asyncio.CancelledError:
            if future.cancelled():
                self.send(wire.CancelAsk(number))
            elif undo is not None and future.result().fault is None:
                undo(future.result().value)
            raise
        if answer.fault is not None:
            raise answer.fault
        return answer.value

    def hear(self, answer: wire.Answer) -> None:
        future, undo = self._asked.pop(answer.ask)
        if not future.cancelled():
            future.set_result(answer)
        elif undo is not None and answer.fault is None:
            undo(answer.value)


class ThrottleProxy:
    """A call costs no message until permits are needed. From then on the coordinator counts every call."""

    may_delay = False

    def __init__(self, index: int, coordinator: Coordinator, stage: Stage, *, counts_tokens: bool) -> None:
        self.stage = stage
        self.counts_tokens = counts_tokens
        self.answered_elsewhere = self.unreported_answers = 0
        self._index = index
        self._coordinator = coordinator
        self._needs_permits = True
        self._epoch = 0
        self._counted = self._uncounted = 0

    def hear(self, state: wire.ThrottleState) -> None:
        self._learn(state)
        if state.needs_permits:
            self._require_permits()
        else:
            self._needs_permits = False

    def try_acquire(self) -> bool:
        self._uncounted += not self._needs_permits
        return not self._needs_permits

    async def acquire(self, tokens: float) -> None:
        if self.try_acquire():
            return
        permit = wire.Permit(self._index, tokens, slot=True)
        with activity.waiting(self.stage, "permit"):
            self._learn(await self._coordinator.ask(permit, lambda _: self._tell("release")))
        self._counted += 1

    async def take_turn(self, tokens: float) -> None:
        if self._needs_permits:
            self._learn(await self._coordinator.ask(wire.Permit(self._index, tokens, slot=False)))

    def sent(self) -> int:
        return self._epoch

    def answered(self) -> None:
        if self._counted:
            self._tell("answered")
        else:
            self.unreported_answers += 1

    def refused(self, epoch: int) -> None:
        self._require_permits()
        self._tell("refused", epoch)

    def heed(self, fault: RetryLater) -> None:
        if fault.after_s is not None:
            self._require_permits()
            self._tell("retry_after", fault.after_s)

    def refund(self, tokens: float) -> None:
        self._tell("refund", tokens)

    def release(self) -> None:
        if self._counted:
            self._counted -= 1
            self._tell("release")
        else:
            self._uncounted -= 1

    def _learn(self, state: wire.ThrottleState) -> None:
        self._epoch = max(self._epoch, state.epoch)
        self.answered_elsewhere = max(self.answered_elsewhere, state.answers)

    def _require_permits(self) -> None:
        self._needs_permits = True
        if self._uncounted:
            self._tell("adopt", self._uncounted)
            self._counted, self._uncounted = self._counted + self._uncounted, 0

    def _tell(self, what: Any, amount: float = 0) -> None:
        self._coordinator.send(wire.CallEvent(self._index, what, amount))


class WorkerSessionPool(SessionPool):
    """A worker's own sessions: as many as the coordinator has given it slots.

    While any worker has a session open, a refusal is no outage: the rollout moves to a worker that has one.
    """

    def __init__(
        self,
        index: int,
        coordinator: Coordinator,
        environment: Environment,
        config: EnvironmentSection,
        resources: Resources,
        name: str,
    ) -> None:
        super().__init__(environment, config, resources, 0, name)
        self._index = index
        self._coordinator = coordinator
        self._open_anywhere = False
        self._has_opened_anywhere = asyncio.Event()
        self._slots_to_trim = 0
        self._playing: set[asyncio.Task[Any]] = set()
        self._not_begun: dict[asyncio.Task[Any] | None, None] = {}

    def add(self, rollout: asyncio.Task[None], *, new_slot: bool) -> None:
        self._limit += new_slot
        self._playing.add(rollout)
        self._not_begun[rollout] = None

    def remove(self, rollout: asyncio.Task[None]) -> None:
        self._playing.discard(rollout)
        self._not_begun.pop(rollout, None)

    def hear(self, message: wire.SessionsOpen) -> None:
        self._open_anywhere = message.any_open
        if message.any_open:
            self._has_opened_anywhere.set()
            self._stage.down = False
        else:
            self._outage.answered()  # any outage begins now

    async def acquire(self) -> Session:
        session = await super().acquire()
        self._not_begun.pop(asyncio.current_task(), None)
        return session

    async def trim(self, slots: int, send_back: Callable[[asyncio.Task[None]], None]) -> None:
        """Rollouts that have never had a session go back to the coordinator. The others end here."""
        self._slots_to_trim += slots
        while True:
            keep = self._limit - self._slots_to_trim
            while len(self._playing) > keep and self._not_begun:
                rollout = self._not_begun.popitem()[0]
                assert rollout is not None
                self.remove(rollout)
                send_back(rollout)
            while self._idle and self._open - len(self._closers) > keep:
                self._close_oldest_idle()
            if max(self._in_use, len(self._playing)) <= self._limit - slots:
                break
            await asyncio.sleep(_TRIM_POLL_S)
        self._limit -= slots
        self._slots_to_trim -= slots
        self._coordinator.send(wire.Trimmed(self._index, slots))

    @property
    def _in_use(self) -> int:
        return self._open + self._opening - self._backing_off

    @property
    def _is_up(self) -> bool:
        return self._open > 0 or self._open_anywhere

    def _count_open(self, change: int) -> None:
        before = self._open
        super()._count_open(change)
        if not (before and self._open):
            self._coordinator.send(wire.SessionsOpen(self._index, self._open > 0))

    async def _new_session(self) -> Session:
        try:
            return await super()._new_session()
        except NeverCreated as fault:
            if await wait_for_event(self._has_opened_anywhere, _OTHERS_OPEN_WITHIN_S):
                raise RetryLater(str(fault), kind=fault.kind) from None
            raise

    async def _refused(self, fault: Fault) -> None:
        if self._is_up:
            begun = len(self._playing) - len(self._not_begun)
            self._coordinator.send(wire.SessionRefused(self._index, max(self._in_use - 1, begun)))
        await super()._refused(fault)


@dataclass(eq=False)
class PoolProxy:
    """Leases sessions on servers that the coordinator started. The coordinator makes their calls."""

    _index: int
    _coordinator: Coordinator
    name: str
    held_up = False  # the coordinator asks its own pool

    async def acquire(self) -> Session:
        def undo(lease: int) -> None:
            self._coordinator.send(wire.ReturnSession(lease, reusable=True))

        lease = await self._coordinator.ask(wire.LeaseSession(self._index), undo)
        return _SessionProxy(lease, self._coordinator)

    def release(self, session: Session) -> None:
        assert isinstance(session, _SessionProxy)
        self._coordinator.send(wire.ReturnSession(session.lease, reusable=True))

    def discard(self, session: Session) -> None:
        assert isinstance(session, _SessionProxy)
        self._coordinator.send(wire.ReturnSession(session.lease, reusable=False))

    def reset(self) -> None:
        pass

    async def aclose(self) -> None:
        pass


@dataclass(eq=False)
class _SessionProxy:
    lease: int
    _coordinator: Coordinator

    async def reset(self, task: Task) -> Step:
        step: Step = await self._call("reset", task)
        return step

    async def step(self, reply: Reply) -> Step:
        # A server is sent neither token ids nor objects.
        step: Step = await self._call("step", Reply(reply.text, reply.reasoning, reply.tool_calls))
        return step

    async def turn_limit(self) -> int:
        return int(await self._call("turn_limit"))

    async def state(self) -> Any:
        return await self._call("state")

    async def healthy(self) -> bool:
        return True  # the coordinator's pool has checked it

    async def close(self) -> None:
        pass  # and closes it

    async def _call(self, method: Literal["reset", "step", "turn_limit", "state"], *args: object) -> Any:
        request = wire.SessionCall(self.lease, method, pickle.dumps(args))
        return pickle.loads(await self._coordinator.ask(request))
