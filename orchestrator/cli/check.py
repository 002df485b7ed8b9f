"""`rollout check`: what a run does up to its first result, keeping nothing and sending no feedback."""

import contextlib
import logging
import tempfile
import time
from collections.abc import Awaitable
from pathlib import Path

from orchestrator.cli import text, views
from orchestrator.cli.process import run_loop, send_logs_to
from orchestrator.config.base import Section
from orchestrator.config.job import JobConfig
from orchestrator.config.load import load_job, parse_overrides
from orchestrator.errors import ConfigError, Fault, StopRun
from orchestrator.ledger.plan import VARIANT
from orchestrator.ledger.records import decode_task
from orchestrator.ledger.writer import Ledger
from orchestrator.policies.base import RemotePolicy
from orchestrator.scheduling.components import Components, open_components
from orchestrator.scheduling.deadlines import timed
from orchestrator.scheduling.episode import Player
from orchestrator.secrets import Secrets
from orchestrator.telemetry.stats import Telemetry
from orchestrator.types import Outcome, Rollout, Task, rollout_id

_PROBE_TIMEOUT_S = 60.0
_PATIENCE_S = 2.0  # someone is watching, so an outage is reported and not waited out


def check_job(config: Path, assignments: list[str]) -> int:
    job = load_job(config, parse_overrides(assignments))
    graders = [_impatient(grader) for grader in job.graders]
    check = _Check(
        job.model_copy(
            update={
                "policy": _impatient(job.policy),
                "environment": _impatient(job.environment),
                "graders": graders,
            }
        )
    )
    check.say("ok", "config", str(config))
    try:
        return run_loop(check.run())
    except ConfigError as error:
        raise ConfigError(check.telemetry.secrets.mask(str(error))) from None


def _impatient(section: Section) -> Section:
    return section.model_copy(update={"outage_s": _PATIENCE_S}) if hasattr(section, "outage_s") else section


class _Check:
    def __init__(self, job: JobConfig) -> None:
        self._job = job
        self._console = text.console()
        self.telemetry = Telemetry(Secrets())
        send_logs_to(text.console(stderr=True), self.telemetry.secrets, logging.ERROR)

    def say(self, verdict: str, part: str, detail: str) -> None:
        self._console.print(f"{verdict:7}", style="green" if verdict == "ok" else "bold red", end="")
        self._console.print(f"{part}: {text.printable(detail)}")

    async def run(self) -> int:
        async with open_components(self._job, self.telemetry) as parts:
            assert parts.player is not None
            task = await self._read_tasks(parts.job)
            ready = [
                await self._probe(
                    "environment", self._open_session(parts.player), self._job.environment.timeout_s
                )
            ]
            if parts.player.policy.remote is not None:
                ready.append(await self._probe("policy", self._ask(parts.player.policy.remote)))
            sinks = [
                await self._probe(f"feedback {config.label}", sink.probe()) for config, sink in parts.sinks
            ]
            passed = all(ready) and await self._trial(parts, task)
        return int(not (passed and all(sinks)))

    async def _read_tasks(self, job: JobConfig) -> Task:
        with tempfile.TemporaryDirectory(prefix="rollout-check-") as folder:
            async with contextlib.aclosing(Ledger(Path(folder))) as ledger:
                await ledger.open()
                await ledger.plan(job, self.telemetry.secrets)
                query = "SELECT (SELECT max(no) FROM tasks), body FROM tasks WHERE no = 1"
                count, first = await ledger.call(lambda: ledger.db.execute(query).fetchone())
        self.say("ok", "tasks", f"{count:,} tasks, {count * self._job.rollouts_per_task:,} rollouts")
        return decode_task(first)

    async def _probe(self, part: str, probe: Awaitable[str], timeout_s: float = _PROBE_TIMEOUT_S) -> bool:
        try:
            self.say("ok", part, await timed(probe, self.telemetry.stage("check"), timeout_s))
        except Fault as fault:
            self.say("FAILED", part, self.telemetry.message(fault))
            return False
        return True

    async def _open_session(self, player: Player) -> str:
        player.pool.release(await player.pool.acquire())
        return f"{self._job.environment.type}, opened a session"

    async def _ask(self, policy: RemotePolicy) -> str:
        began = time.monotonic()
        await policy.probe()
        return f"answered in {time.monotonic() - began:.2f} s"

    async def _trial(self, parts: Components, task: Task) -> bool:
        assert parts.player is not None
        name, began = rollout_id(VARIANT, task.id, 0), time.monotonic()
        rollout = Rollout(id=name, task=task, sample=0, variant=VARIANT, status=Outcome.FAILED)
        try:
            rollout.trajectory, rollout.error = await parts.player.play(task)
            rollout.seconds = time.monotonic() - began
            if rollout.error is None:
                (await parts.grading.grade(rollout.trajectory)).apply_to(rollout)
            if rollout.error is None and parts.grading.has_group_graders:
                (await parts.grading.grade_group([rollout]))[0].apply_to(rollout)
        except StopRun as reason:
            self.say("FAILED", "trial", self.telemetry.message(reason))
            return False
        self.say("FAILED" if rollout.error else "ok", "trial", "one rollout of the first task\n")
        with self._console.capture() as shown:
            views.print_rollout(self._console, rollout)
        self._console.file.write(self.telemetry.secrets.mask(shown.get()))
        return rollout.error is None
