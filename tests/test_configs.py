"""Runs every job in configs/ that has no test of its own in tests/configs/."""

from pathlib import Path

import pytest
import yaml

from orchestrator import Orchestrator
from orchestrator.testing import SimulatedModel

TESTS = Path(__file__).parent
JOBS = [
    job
    for job in sorted(TESTS.parent.glob("configs/*/job.yaml"))
    if not (TESTS / f"configs/test_{job.parent.name.replace('-', '_')}.py").exists()
]


@pytest.mark.parametrize("job", JOBS, ids=lambda job: job.parent.name)
async def test_every_rollout_is_scored(job, out):
    policy = yaml.safe_load(job.read_text())["policy"]
    remote = isinstance(policy, dict) and "base_url" in policy
    async with SimulatedModel() as model:
        overrides = {"policy.base_url": model.base_url} if remote else {}
        summary = await Orchestrator.from_config(job, out=out, overrides=overrides).run()
    assert summary.ok and summary.scored == summary.planned > 0, summary.failures
    assert model.answers or not remote


def test_every_folder_holds_a_job():
    folders = [path for path in TESTS.parent.glob("configs/*") if path.is_dir()]
    assert folders and [folder.name for folder in folders if not (folder / "job.yaml").exists()] == []
