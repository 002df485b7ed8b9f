"""With no cluster to join, a run starts its own and removes it. test_ray.py sets the scene."""

import os
import re

import psutil

from support import ROOT, sums, unused_port, wait_until

assert os.environ.get("RAY_USAGE_STATS_REPORT_URL"), "run this through test_ray.py, which keeps Ray at home"


def test_an_address_that_does_not_answer_is_named(cli):
    address = f"127.0.0.1:{unused_port()}"
    executor = {"type": "ray", "address": address, "start_timeout_s": 10}
    cli.job(sums(1), policy={"type": "simulated"}, executor=executor)
    assert f"executor.address: cannot reach {address}" in cli.run(status=2).stderr


def test_a_local_cluster_comes_and_goes(cli):
    def left_over():
        commands = (" ".join(p.info["cmdline"] or ()) for p in psutil.process_iter(["cmdline"]))
        return [line for line in commands if f"{os.environ['RAY_TMPDIR']}/ray/" in line]

    example = re.search(
        r"```yaml\n(executor:\n  type: ray.*?)```", (ROOT / "docs/executors.md").read_text(), re.DOTALL
    )
    cli.job(sums(50), policy={"type": "simulated"})
    (cli.folder / "words.txt").touch()
    cli.env["GAME_KEY"] = "hush-hush"
    executor = example[1].removeprefix("executor:")
    cli.run("--set", f"executor={executor}", "--set", "executor.address=local", "--set", "executor.workers=1")
    assert [row["status"] for row in cli.rows()] == ["scored"] * 50
    wait_until(lambda: not left_over())
