"""A trainer's side of an open engine: versions, steps, and starting again after a fault."""

import asyncio
import contextlib
import hashlib
import operator
from collections.abc import Iterable, Iterator
from typing import Any

from orchestrator.errors import ConfigError
from orchestrator.ledger import history, on_demand
from orchestrator.ledger.token_arrays import to_lists
from orchestrator.ledger.writer import Ledger
from orchestrator.scheduling.components import Components
from orchestrator.training import sampling as call_sampling
from orchestrator.training.collecting.collector import Collector
from orchestrator.training.requests.at_version import play_at_version
from orchestrator.training.requests.keys import key_for
from orchestrator.training.requests.new_groups import NOT_ROWS
from orchestrator.training.requests.queue import GroupQueue
from orchestrator.training.requests.runner import RequestRunner
from orchestrator.training.restarts import TrainingEnd
from orchestrator.training.results import batches
from orchestrator.training.updates.weight_updates import WeightUpdates
from orchestrator.training_types import Batch
from orchestrator.util import codec
from orchestrator.util.background import Background
from orchestrator.util.blocking import ran_to_its_end
from orchestrator.util.concurrency import uninterrupted

MAX_GROUPS = 100_000
MAX_VERSION = 2**53


class Phases:
    """Serves `collect`, `evaluate` and submissions. After a fault or a stop, the next call starts again."""

    def __init__(
        self, components: Components, ledger: Ledger, background: Background, queue: type[GroupQueue]
    ) -> None:
        self._runner_args = (components, ledger, queue)
        self._background = background
        self._ledger = ledger
        self._version_gate = components.version_gate
        self._metrics = components.telemetry.training
        self._log = components.telemetry.log
        self.updates = WeightUpdates(components, ledger, background)
        self._starting = asyncio.Lock()
        self._collecting = asyncio.Lock()
        self._collector: Collector | None = None
        self.current: RequestRunner | None = None
        self._last_version: int | None = None
        self._batches_at_version = 0
        self._stride: int | None = None
        """How far the version moves from one batch to the next."""
        self._warned_of_repeat = False
        self.end = TrainingEnd(ledger)
        self._has_its_batch = False
        """Whether the latest `collect` of a trainer in this process returned."""
        self.under_way = 0
        """The calls of `collect` and `evaluate` that are playing at the current version."""

    async def runner(self) -> RequestRunner:
        await self.updates.follow()
        async with self._starting:
            if (old := self.current) is not None and old.run.stopping.is_set() and not old.queue.backlog:
                await asyncio.wait([old.running])  # it was stopped while idle, which must not fail this call
            if self.current is None or self.current.running.done():
                runner = RequestRunner(*self._runner_args)
                await runner.start(self._background)
                self.current, self._collector = runner, Collector(runner)
            return self.current

    async def aclose(self) -> None:
        if self.current is not None:
            await self.current.close()

    async def trainer_left(self, error: BaseException | None) -> None:
        """The trainer in this process is leaving its `with` block, by `error` if there is one."""
        async with contextlib.aclosing(self.updates):
            if self._has_its_batch and ran_to_its_end(error):
                await self.end.reached()

    def set_version(self, version: Any) -> int:
        number = self._metrics.version = checked_version(version)
        self._version_gate.set_version(number)
        return number

    async def pause(self) -> None:
        await self.updates.pause()

    async def resume(self, version: int | None) -> None:
        if version is not None:
            self.set_version(version)
        await self.updates.resume(with_version=version is not None)

    async def collect(
        self,
        groups: int | None,
        tasks: Iterable[Any] | None,
        version: int,
        step: str | int | None,
        variant: str | None,
        size: int | None,
        sampling: Any = None,
        *,
        served: bool = False,
        arrays: bool = True,
    ) -> Batch:
        self._has_its_batch = False
        if (groups is None) == (tasks is None):
            raise ConfigError("give `groups` (a number, drawn from the job's tasks) or `tasks` (your own)")
        if tasks is None and (variant is not None or size is not None):
            raise ConfigError(
                "`variant` and `rollouts_per_task` go with `tasks`. With `groups`, see training.mix."
            )
        count = None if groups is None else _whole_number(groups, "groups", 1, MAX_GROUPS)
        version, stated = checked_version(version), self._version_gate.version
        async with self._collecting:
            # An update while this call waited for its turn is later news than the call's own version.
            current = self._version_gate.version
            self._begin(version if current is None or current == stated else max(version, current))
            earlier = self._batches_at_version if version == self._last_version else 0
            key = key_for("step", f"{version}.{earlier}" if step is None else step)
            with self._playing():
                await self.end.check(key)
                if self._last_version is not None and version > self._last_version:
                    self._stride = version - self._last_version
                runner = await self.runner()
                self.updates.report_restarts()
                names = [variant] if count is None else runner.config.mix or [runner.runtimes[0].variant.name]
                settings = call_sampling.checked(sampling, map(runner.runtime, names))
                await self._ledger.call(history.abandon_evaluations, self._ledger.db, key, version)
                if count is None:
                    runtime, rows = runner.runtime(variant), _as_list(tasks)
                    batch = await play_at_version(
                        runner, key, runtime, rows, version, size, settings, evaluation=False
                    )
                else:
                    assert self._collector is not None
                    batch = await self._collector.collect(key, count, version, self._stride, settings)
            if not arrays:  # before the step counts, or a cancel meanwhile would skip this batch
                await to_lists(batch)
            if not batch.repeated:
                await self.end.goes_on()
            self._last_version, self._batches_at_version = version, earlier + 1
            self._has_its_batch = not served
        self._record(batch)
        return batch

    async def evaluate(
        self, variant: str | None, tasks: Iterable[Any] | None, version: int, sampling: Any = None
    ) -> Batch:
        version, rows = _whole_number(version, "policy_version", 0, MAX_VERSION), _as_list(tasks)
        if self.under_way and version != (current := self._version_gate.version):
            # To state this version would relabel the rollouts under way, so only a stored result will do.
            runner = await self.runner()
            key = await self._evaluation_key(runner, variant, rows, version, sampling)
            if (known := await runner.ledger.call(on_demand.find, runner.ledger.db, key)) and known.answered:
                return await runner.result(key)
            raise ConfigError(
                f"policy_version {version} cannot be evaluated while another call is playing at {current}. "
                "Wait for that call. If the weights have changed, say so first with `resume` or `rewind`."
            )
        self._begin(version)
        with self._playing():
            runner = await self.runner()
            self.updates.report_restarts()
            key = await self._evaluation_key(runner, variant, rows, version, sampling)
            runtime = runner.runtime(variant)
            settings = call_sampling.checked(sampling, [runtime])
            return await play_at_version(runner, key, runtime, rows, version, None, settings, evaluation=True)

    async def rewind(self, version: Any, step: str | int | None) -> None:
        version = _whole_number(version, "policy_version", 0, MAX_VERSION)
        key = None if step is None else key_for("step", step)
        await (await self.runner()).close()  # a `collect` under way raises, and lets go of its lock
        async with self._collecting, self._starting:
            await self.aclose()
            # The next call starts a new runner, which reads everything from the ledger as after a restart.
            await uninterrupted(self._ledger.call(history.rewind, self._ledger.db, version, key))
            self.end.forget()
            self._last_version, self._has_its_batch = None, False
            self.set_version(version)

    async def _evaluation_key(
        self, runner: RequestRunner, variant: str | None, rows: list[Any] | None, version: int, sampling: Any
    ) -> str:
        runtime = runner.runtime(variant)
        if runtime.job.policy.learns:
            raise ConfigError(
                "this policy would train on the evaluation. Set policy.training to false for it."
            )
        # Named by its tasks too, so that several sets can be evaluated at one version.
        content = rows or await runner.ledger.call(on_demand.source, runner.ledger.db, runtime.no)
        asked: list[Any] = [content, runtime.job.rollouts_per_task]
        if settings := call_sampling.checked(sampling, [runtime]):
            asked.append(settings)
        digest = hashlib.sha256(codec.dumps(asked)).hexdigest()[:12]
        return key_for("evaluation", f"{runtime.name}@{version}#{digest}")

    @contextlib.contextmanager
    def _playing(self) -> Iterator[None]:
        self.under_way += 1
        try:
            yield
        finally:
            self.under_way -= 1

    async def submit(self, tasks: Iterable[Any], key: object, variant: str | None, size: int | None) -> bool:
        runner, rows = await self.runner(), () if tasks is None else tasks
        self.updates.report_restarts()
        return await runner.submit(
            key_for("key", key), runner.runtime(variant), rows, size=size, bounded=True
        )

    async def result(self, key: object) -> Batch:
        return await (await self.runner()).result(key_for("key", key))

    async def withdraw(self, key: object) -> int:
        earlier, runner = self.current, await self.runner()
        # After a fault, the new runner would first replay these very tasks, and might stop again.
        with contextlib.nullcontext() if runner is earlier else runner.starting_nothing():
            return await runner.withdraw(key_for("key", key))

    def _begin(self, version: int) -> int:
        if self._version_gate.paused:
            raise ConfigError("the policy is paused, so no batch could finish. Call `resume` first.")
        return self.set_version(version)

    def _record(self, batch: Batch) -> None:
        metrics = self._metrics
        if batch.repeated:
            if not self._warned_of_repeat:
                advice = "to start training afresh, choose another `out`"
                self._log.warning(
                    f"this step was collected before, and is repeated; {advice}", step=batch.step
                )
            self._warned_of_repeat = True
            return
        metrics.wait.observe(batch.stats.waited_s)
        metrics.groups += len(batch.groups)
        metrics.uniform_groups += batch.stats.uniform_groups
        metrics.mean_reward = batch.stats.mean_reward
        for lag in batches.staleness(batch.groups, batch.policy_version):
            metrics.staleness.observe(lag)
        if batches.has_unknown_weights(batch, self._version_gate.table):
            said = "a stale replica sampled rollouts of this batch, so their policy_version is None"
            self._log.warning(said, step=batch.step)
        if batch.short:
            self._log.warning("the batch is short", step=batch.step, reason=batch.short)


def checked_version(version: Any) -> int:
    return _whole_number(version, "policy_version", 0, MAX_VERSION)


def _as_list(tasks: Iterable[Any] | None) -> list[Any] | None:
    if isinstance(tasks, str | bytes | dict) or not isinstance(tasks, Iterable | None):
        raise ConfigError(NOT_ROWS)
    return None if tasks is None else list(tasks)


def _whole_number(value: Any, name: str, least: int, most: int) -> int:
    number = operator.index(value) if hasattr(value, "__index__") and not isinstance(value, bool) else None
    if number is None or not least <= number <= most:
        raise ConfigError(f"{name} must be a whole number from {least} to {most:,}")
    return number
