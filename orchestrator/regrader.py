"""An engine that only grades: it builds no policy, and plays no episode."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from orchestrator.analysis.summary import Summary
from orchestrator.config.load import load_job
from orchestrator.engine import Orchestrator
from orchestrator.errors import ConfigError
from orchestrator.ledger import files, regrade
from orchestrator.ledger.writer import Ledger
from orchestrator.scheduling.components import Components


class Regrader(Orchestrator):
    _plays = False

    def __init__(self, folder: Path, config: Path, overrides: Mapping[str, Any], *, feedback: bool) -> None:
        with files.reading(folder):
            job = load_job(config, overrides, grading_only=True)
        if feedback and not job.feedback:
            raise ConfigError(f"--feedback needs a sink under `feedback` in {config}")
        self._feedback = feedback
        self._set_up(job if feedback else job.model_copy(update={"feedback": []}), folder, None)

    async def _plan(self, ledger: Ledger, components: Components) -> None:
        secrets = self._telemetry.secrets
        await ledger.call(lambda: regrade.begin(ledger.db, self._job, secrets, feedback=self._feedback))

    async def run(self, *, retry_failed: bool = False) -> Summary:
        async with self._open() as (_, ledger):
            summary = await super().run()
            if not summary.ungraded:
                await ledger.call(regrade.end, ledger.db)
            return summary
