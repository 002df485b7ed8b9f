"""Builds the plug-ins of a job, and closes each one however the run ends."""

import asyncio
import contextlib
import resource
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass

from orchestrator.config.job import JobConfig
from orchestrator.environments.base import Environment, TaskSource
from orchestrator.environments.pool import SessionPool
from orchestrator.errors import ConfigError, Fault, as_fault
from orchestrator.feedback.config import Sink, SinkSection
from orchestrator.grading.base import Resources
from orchestrator.grading.stage import Grading
from orchestrator.policies.guarded import GuardedPolicy
from orchestrator.scheduling.breaker import Breaker
from orchestrator.scheduling.deadlines import timed
from orchestrator.scheduling.episode import Player
from orchestrator.scheduling.throttle import Throttle
from orchestrator.telemetry.stats import Telemetry

CLOSE_TIMEOUT_S = 20.0
_SPARE_FILES = 128


@dataclass
class Components:
    player: Player | None
    """None in a regrade."""
    grading: Grading
    sinks: list[tuple[SinkSection, Sink]]
    breakers: list[Breaker]
    job: JobConfig
    """With the environment's tasks as its rows, if it takes them from there."""

    def forget_faults(self) -> None:
        """A new invocation tries again what stopped the last."""
        for breaker in self.breakers:
            breaker.reset()
        if self.player is not None:
            self.player.pool.reset()


@contextlib.asynccontextmanager
async def open_components(
    job: JobConfig, telemetry: Telemetry, *, plays: bool = True
) -> AsyncIterator[Components]:
    _allow_open_files(job)

    async def close(name: str, aclose: Callable[[], Awaitable[None]]) -> None:
        try:
            async with asyncio.timeout(CLOSE_TIMEOUT_S):
                await aclose()
        except BaseException as error:
            telemetry.log.warning("did not close cleanly", part=name, error=str(as_fault(error)))

    async with contextlib.AsyncExitStack() as stack:
        resources, player = Resources(telemetry, job.concurrency), None
        if plays or any(grader.needs_environment for grader in job.all_graders):
            resources.environment = job.environment.build(telemetry.secrets)
            stack.push_async_callback(close, "environment", resources.environment.aclose)
        if plays and resources.environment is not None:
            pool = SessionPool(resources.environment, job.environment, telemetry, job.concurrency)
            stack.push_async_callback(close, "sessions", pool.aclose)
            policy = GuardedPolicy(
                job.policy,
                telemetry.secrets,
                Throttle(
                    job.policy, telemetry.stage("policy"), job.concurrency, job.policy.tokens_per_minute
                ),
            )
            stack.push_async_callback(close, "policy", policy.aclose)
            resources.breakers.append(policy.breaker)
            player = Player(job, policy, pool, telemetry)
        grading = Grading(job.all_graders, resources)
        stack.push_async_callback(close, "graders", grading.aclose)
        await grading.start()
        sinks: list[tuple[SinkSection, Sink]] = []
        for config in job.feedback:
            sinks.append((config, sink := config.build(telemetry.secrets)))
            stack.push_async_callback(close, config.label, sink.aclose)
        if job.tasks.from_environment:
            job = await _with_tasks(job, resources.environment, telemetry)
        yield Components(player, grading, sinks, resources.breakers, job)


async def _with_tasks(job: JobConfig, environment: Environment | None, telemetry: Telemetry) -> JobConfig:
    if not isinstance(environment, TaskSource):
        raise ConfigError(f"tasks.from_environment: the {job.environment.type} environment lists no tasks")
    try:
        rows = await timed(environment.tasks(), telemetry.stage("sessions"), job.environment.timeout_s)
    except Fault as fault:
        raise ConfigError(f"cannot get the environment's tasks: {telemetry.message(fault)}") from None
    return job.model_copy(update={"tasks": job.tasks.model_copy(update={"rows": rows})})


def _allow_open_files(job: JobConfig) -> None:
    """Shells often allow 1,024 open files, and every call in flight needs one."""
    remote = (job.policy.type not in ("python", "simulated")) + job.environment.opens_sockets
    needed = remote * job.concurrency + sum(sink.concurrency for sink in job.feedback) + _SPARE_FILES
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    most = 2**31 if hard == resource.RLIM_INFINITY else hard
    for wanted in (min(most, 2 * needed), needed):  # plug-ins open files too
        if soft == resource.RLIM_INFINITY or soft >= wanted >= needed:
            return
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (max(wanted, needed), hard))
            return
    raise ConfigError(
        f"concurrency {job.concurrency:,} needs about {needed:,} open files; this system allows {soft:,}. "
        f"Raise the hard limit (ulimit -Hn {needed}) or lower concurrency."
    )
