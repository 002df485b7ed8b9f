from pathlib import Path

from orchestrator import Orchestrator
from orchestrator.testing import SimulatedEnvironment, SimulatedModel

JOB = Path(__file__).parents[2] / "configs/openenv/job.yaml"


async def test_the_simulated_model_wins_the_simulated_game(tmp_path):
    async with SimulatedModel() as model, SimulatedEnvironment() as game:
        overrides = {"policy.base_url": model.base_url, "environment.url": game.url}
        summary = await Orchestrator.from_config(JOB, out=tmp_path, overrides=overrides).run()
    assert (summary.ok, summary.scored, summary.mean_reward) == (True, 12, 1)
