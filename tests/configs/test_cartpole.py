from pathlib import Path

from orchestrator import Orchestrator

JOB = Path(__file__).parents[2] / "configs/cartpole/job.yaml"


async def test_the_pole_stays_up_until_the_time_limit(tmp_path):
    summary = await Orchestrator.from_config(JOB, out=tmp_path).run()
    assert (summary.ok, summary.mean_reward, summary.stop_reasons) == (True, 500, {"truncated": 3})
