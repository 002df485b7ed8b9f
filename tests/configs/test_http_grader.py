import runpy
import subprocess
import sys
from pathlib import Path

from orchestrator import read_rollouts
from orchestrator.testing.server import LoopbackServer

FOLDER = Path(__file__).parents[2] / "configs/http-grader"


class ExampleServer(LoopbackServer):
    def _routes(self):
        return runpy.run_path(str(FOLDER / "server.py"))["routes"]


def test_the_example_server_scores_every_rollout(tmp_path):
    with ExampleServer() as server:
        here = ["--out", tmp_path, "--set", f"graders.0.url={server.url}/grade"]
        subprocess.run([sys.executable, "-m", "orchestrator", "run", FOLDER / "job.yaml", *here], check=True)
    rollouts = list(read_rollouts(tmp_path))
    assert len(rollouts) == 6
    for rollout in rollouts:
        reply = rollout.trajectory.completion
        assert rollout.reward == reply.endswith(f" {rollout.task.answer}.")
        assert rollout.scores["http"].metrics == {"characters": len(reply)}
