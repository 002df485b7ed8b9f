"""The two RLlib jobs against stand-ins. tests/peers runs them with their trainers."""

from rllib.stand_ins import LinkServer, PolicyServer, always

from orchestrator import Orchestrator
from support import ROOT


async def run(name, out, **policy):
    overrides = {"rollouts_per_task": 5, **{f"policy.{key}": value for key, value in policy.items()}}
    job = ROOT / "configs" / name / "job.yaml"
    return await Orchestrator.from_config(job, out=out, overrides=overrides).run()


async def test_cartpole_is_reported_over_rllink(out):
    async with LinkServer() as trainer:
        trainer.weights = always(0, inputs=4)
        summary = await run("rllib", out, port=trainer.port)
    assert summary.scored == len(trainer.episodes) == 5
    assert round(5 * summary.mean_reward) == trainer.steps


async def test_both_agents_are_paid_through_a_policy_server(out):
    async with PolicyServer() as server:
        summary = await run("rllib-agents", out, url=server.policy()["url"])
    calls = [call for episode in server.played() for call in episode]
    assert [set(call[1]) for call in calls if call[0] == "END_EPISODE"] == [{"hare", "tortoise"}] * 5
    paid = sum(sum(call[1].values()) for call in calls if call[0] == "LOG_RETURNS")
    assert round(5 * summary.mean_reward) == paid
