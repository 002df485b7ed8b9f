"""An engine that only grades: it builds no policy, and plays no episode."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from orchestrator.analysis.summary import Summary
from orchestrator.config.load import Variant, load_variants
from orchestrator.engine import Orchestrator
from orchestrator.errors import ConfigError
from orchestrator.ledger import files, regrade
from orchestrator.ledger.writer import Ledger
from orchestrator.scheduling.components import Components


class Regrader(Orchestrator):
    _plays = False

    def __init__(self, folder: Path, config: Path, overrides: Mapping[str, Any], *, feedback: bool) -> None:
        with files.reading(folder) as db:
            self._numbers = dict(db.execute("SELECT name, no FROM variants").fetchall())
        given = {name: job for name, _, job in load_variants(config, overrides, grading_only=True)}
        first = next(iter(given.values()))
        if feedback and not first.feedback:
            raise ConfigError(f"--feedback needs a sink under `feedback` in {config}")
        alike = all(job.grading_identity() == first.grading_identity() for job in given.values())
        if not alike and (unnamed := [name for name in self._numbers if name not in given]):
            raise ConfigError(
                f"{config} varies the graders, and does not have the run's variant {unnamed[0]}"
            )
        self._feedback = feedback
        sinks = {"feedback": first.feedback if feedback else []}
        variants = [
            Variant(name, {}, given.get(name, first).model_copy(update=sinks)) for name in self._numbers
        ]
        self._set_up(variants, folder, None)

    async def _plan(self, ledger: Ledger, components: Components) -> None:
        for lane in components.lanes:
            lane.no = self._numbers[lane.name]
        jobs, secrets = {lane.no: lane.job for lane in components.lanes}, self._telemetry.secrets
        await ledger.call(lambda: regrade.begin(ledger.db, jobs, secrets, feedback=self._feedback))

    async def run(self, *, retry_failed: bool = False) -> Summary:
        async with self._open() as (_, ledger):
            summary = await super().run()
            if not summary.ungraded:
                await ledger.call(regrade.end, ledger.db)
            return summary
