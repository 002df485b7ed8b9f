"""The client of `rollout serve`. It has the engine's methods, and returns the same types.

Every request is safe to send again, so a broken connection or a restart of the server costs only time.
"""

import asyncio
import contextlib
import logging
import uuid
from collections.abc import AsyncGenerator, Callable, Iterable, Iterator, Mapping
from typing import Any, Self

import msgspec

from orchestrator.errors import ConfigError, Fault, StopRun
from orchestrator.ledger.token_arrays import to_lists
from orchestrator.service import wire
from orchestrator.service.heartbeat import Heartbeat
from orchestrator.service.transport import Transport
from orchestrator.service.wire import Health
from orchestrator.tasks.values import BadInput, plain
from orchestrator.telemetry.in_flight import WorkInFlight
from orchestrator.training.updates.rolling import rolling_update
from orchestrator.training_types import Batch, Group, Replica
from orchestrator.types import Task
from orchestrator.util.blocking import Blocking, HasBlockingForms, blocking_form, ran_to_its_end
from orchestrator.util.concurrency import uninterrupted

__all__ = ["Client", "Health"]

_FINISH_S = 10.0
_log = logging.getLogger("orchestrator.client")


class Client(HasBlockingForms):
    """Enter it with `async with`, or with `with` for the methods that end in `_sync`.

    `token_env` names the variable that holds the token. A call raises `RetryLater` once the server has been
    away or full for `patience_s`. No connection stays silent for longer than `wait_s` while work goes on.
    """

    def __init__(
        self, url: str, *, token_env: str | None = None, patience_s: float = 300, wait_s: float = wire.WAIT_S
    ) -> None:
        self._transport = Transport(url, token_env, patience_s, wait_s)
        self._heartbeat_transport = Transport(url, token_env, patience_s, wait_s)
        self._heartbeat: Heartbeat | None = None
        self._call = self._transport.call
        self._blocking = Blocking(self, "open the Client first: `with client:`")
        self._last: tuple[int | None, int] = (None, 0)
        """The version of the latest batch, and how many batches it has had."""
        self._updates, self._version = 0, 0
        """How often this client has said that the weights changed, and to which version last."""
        self._name = uuid.uuid4().hex
        self._counts_steps = False
        self._has_its_batch = False
        """Whether the latest `collect` returned."""

    async def collect(
        self,
        groups: int | None = None,
        *,
        policy_version: int,
        tasks: Iterable[Any] | None = None,
        step: str | int | None = None,
        variant: str | None = None,
        rollouts_per_task: int | None = None,
        sampling: Mapping[str, Any] | None = None,
        arrays: bool = False,
    ) -> Batch:
        """One phase. The default `step` is the engine's, counted here so that asking again is safe."""
        self._transport.session()
        check_version = self._version_check(policy_version)
        async with self._collecting:
            check_version()
            earlier = self._last[1] if policy_version == self._last[0] else 0
            self._has_its_batch, self._counts_steps = False, step is None
            counted = f"{policy_version}.{earlier}"
            if step is None and self._heartbeat is None:
                self._heartbeat = Heartbeat(self._heartbeat_transport, self._name)
            batch = await self._batch(
                "collect",
                arrays,
                check_version,
                step=counted if step is None else step,
                policy_version=policy_version,
                groups=groups,
                tasks=_rows(tasks),
                variant=variant,
                rollouts_per_task=rollouts_per_task,
                counted_by=self._name if step is None else None,
                **_sampling(sampling),
            )
            self._last, self._has_its_batch = (batch.policy_version, earlier + 1), True
            if step is None and self._heartbeat is not None:
                self._heartbeat.first_step = self._heartbeat.first_step or counted
        return batch

    async def evaluate(
        self,
        variant: str | None = None,
        *,
        policy_version: int,
        tasks: Iterable[Any] | None = None,
        sampling: Mapping[str, Any] | None = None,
        arrays: bool = False,
    ) -> Batch:
        fields = {"variant": variant, "policy_version": policy_version, **_sampling(sampling)}
        check_version = self._version_check(policy_version)
        return await self._batch("evaluate", arrays, check_version, tasks=_rows(tasks), **fields)

    async def rewind(self, policy_version: int, *, step: str | int | None = None) -> None:
        self._note_update(policy_version)
        await self._call("rewind", Health, policy_version=policy_version, step=step)
        self._last, self._has_its_batch = (None, 0), False

    async def submit(
        self,
        tasks: Iterable[Any],
        *,
        key: str,
        variant: str | None = None,
        rollouts_per_task: int | None = None,
    ) -> bool:
        """False if the server already had them, as it may after a retry. Waits while the backlog is full."""
        fields = {"key": key, "variant": variant, "rollouts_per_task": rollouts_per_task}
        return (await self._call("submit", wire.Submitted, tasks=_rows(tasks), **fields)).new

    async def result(self, key: str, *, arrays: bool = False) -> Batch:
        return await self._batch("result", arrays, key=key)

    def stream_result(self, key: str) -> AsyncGenerator[tuple[int, Group], None]:
        """Each group of a submission once, as it finishes, with its index in the batch's groups."""
        return self._transport.stream(key)

    async def withdraw(self, key: str) -> int:
        return (await self._call("withdraw", wire.Withdrawn, key=key)).groups

    async def in_flight(self) -> WorkInFlight:
        return await self._call("in_flight", WorkInFlight)

    async def cancel(self, rollout_id: str) -> bool:
        return (await self._call("cancel", wire.Cancelled, rollout_id=rollout_id)).cancelled

    async def set_version(self, policy_version: int) -> None:
        """State the version that turns record from now on, without lifting a pause."""
        self._note_update(policy_version)
        await self._call("set_version", Health, policy_version=policy_version)

    async def pause(self) -> None:
        await self._call("pause", Health, counted_by=self._name if self._counts_steps else None)

    async def resume(self, policy_version: int | None = None) -> None:
        self._note_update(policy_version)
        await self._call("resume", Health, policy_version=policy_version)

    async def replicas(self) -> list[Replica]:
        return (await self._call("replicas", wire.Replicas)).replicas

    async def add_replica(
        self, url: str, *, policy_version: int | None = None, variant: str | None = None
    ) -> None:
        await self._call(
            "add_replica", wire.Replicas, url=url, policy_version=policy_version, variant=variant
        )

    async def drain_replica(self, url: str) -> None:
        await self._call("drain_replica", wire.Replicas, url=url)

    async def remove_replica(self, url: str) -> None:
        await self._call("remove_replica", wire.Replicas, url=url)

    def rolling_update(self, policy_version: int, *, at_a_time: int = 1) -> AsyncGenerator[list[str], None]:
        """Yields the URLs of drained replicas, a few at a time. Load the weights into them in your loop."""
        return rolling_update(self, policy_version, at_a_time)

    def rolling_update_sync(self, policy_version: int, *, at_a_time: int = 1) -> Iterator[list[str]]:
        return self._blocking.iterate(self.rolling_update(policy_version, at_a_time=at_a_time))

    async def health(self) -> Health:
        """Asks once, and raises `RetryLater` if the server cannot be reached."""
        return await self._transport.health()

    collect_sync = blocking_form(collect)
    evaluate_sync = blocking_form(evaluate)
    rewind_sync = blocking_form(rewind)
    submit_sync = blocking_form(submit)
    result_sync = blocking_form(result)
    withdraw_sync = blocking_form(withdraw)
    in_flight_sync = blocking_form(in_flight)
    cancel_sync = blocking_form(cancel)
    set_version_sync = blocking_form(set_version)
    pause_sync = blocking_form(pause)
    resume_sync = blocking_form(resume)
    replicas_sync = blocking_form(replicas)
    add_replica_sync = blocking_form(add_replica)
    drain_replica_sync = blocking_form(drain_replica)
    remove_replica_sync = blocking_form(remove_replica)
    health_sync = blocking_form(health)

    def stream_result_sync(self, key: str) -> Iterator[tuple[int, Group]]:
        return self._blocking.iterate(self.stream_result(key))

    async def __aenter__(self) -> Self:
        self._transport.open()
        self._collecting = asyncio.Lock()
        return self

    async def __aexit__(self, kind: object = None, error: BaseException | None = None, *_: object) -> None:
        try:
            if self._has_its_batch and ran_to_its_end(error):
                await self._finish()
        finally:
            self._has_its_batch, heartbeat, self._heartbeat = False, self._heartbeat, None
            async with contextlib.aclosing(self._transport):
                if heartbeat is not None:
                    await uninterrupted(heartbeat.aclose())

    async def _batch(
        self, name: str, arrays: bool, before_retry: Callable[[], None] = lambda: None, **fields: Any
    ) -> Batch:
        batch = await self._call(name, Batch, before_retry, **fields)
        return batch if arrays else await to_lists(batch)

    def _note_update(self, version: int | None) -> None:
        if version is not None:
            self._updates, self._version = self._updates + 1, version

    def _version_check(self, version: int) -> Callable[[], None]:
        """A request states its version, so sending it after an update would mislabel the new weights."""
        updates = self._updates

        def check() -> None:
            if self._updates != updates and self._version != version:
                raise StopRun(
                    f"the weights changed to version {self._version} while a call for version {version} "
                    "was waiting to reach the server. Ask again at the new version."
                )

        return check

    async def _finish(self) -> None:
        """A training that went well must not fail, or wait long, because its server was stopped first."""
        try:
            async with asyncio.timeout(_FINISH_S), self._transport.request("v1/finish", b"{}"):
                pass
        except (TimeoutError, ConfigError, Fault):
            advice = "Give it another --out before you train afresh"
            _log.warning("%s was not told that this training has ended. %s.", self._transport.origin, advice)


def _rows(tasks: Iterable[Any] | None) -> list[Any] | None:
    if tasks is None:
        return None
    if isinstance(tasks, str | bytes | Mapping) or not isinstance(tasks, Iterable):
        raise ConfigError('give a list of rows, such as [{"prompt": ..., "answer": ...}]')
    rows: list[Any] = []
    try:
        for row in tasks:
            ready = isinstance(row, Task)
            rows.append({wire.READY_TASK: plain(msgspec.structs.asdict(row))} if ready else plain(row))
    except BadInput as error:
        raise ConfigError(f"tasks.rows[{len(rows)}]: {error}") from None
    return rows


def _sampling(sampling: Mapping[str, Any] | None) -> dict[str, Any]:
    try:
        return {} if sampling is None else {"sampling": plain(sampling)}
    except BadInput as error:
        raise ConfigError(f"sampling: {error}") from None
