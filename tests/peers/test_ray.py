"""Runs ray_cases.py in the environment that has Ray, cut off from the network where the system allows."""

import contextlib
import os
import subprocess
import tempfile
from pathlib import Path

import psutil
import pytest

from support import ROOT, unused_port

# Nothing can then leave the machine or outlive the test.
ISOLATED = [
    "unshare",
    "-rnpf",
    "--mount-proc",
    "--kill-child",
    "sh",
    "-c",
    'ip link set lo up && exec "$@"',
    "sh",
]


def can_isolate():
    with contextlib.suppress(OSError):
        return subprocess.run([*ISOLATED, "true"], capture_output=True).returncode == 0
    return False


@pytest.mark.timeout(1200)
@pytest.mark.parametrize("cases", ["ray_cases.py", "ray_own_cluster.py"])
def test_on_ray(cases):
    python = ROOT / ".peers/ray/venv/bin/python"
    if not python.exists():
        pytest.fail(f"{python} is missing. Run: .ci/peers ray")
    # Not pytest's folder, which is too deep for the sockets that Ray puts in it.
    with tempfile.TemporaryDirectory(prefix="ray", dir="/tmp", ignore_cleanup_errors=True) as folder:
        # Without this file and these settings, Ray calls cloud metadata services and its statistics host.
        Path(folder, "ray_bootstrap_config.yaml").write_text("{}")
        settings = {
            "HOME": folder,
            "RAY_TMPDIR": folder,
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_USAGE_STATS_REPORT_URL": f"http://127.0.0.1:{unused_port()}",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        }
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")}
        command = [python, "-m", "pytest", "-v", "--timeout=300", f"--basetemp={folder}/tests"]
        command += ["-p", "no:cacheprovider", Path(__file__).with_name(cases)]
        process = psutil.Popen(
            [*(ISOLATED if can_isolate() else []), *command], cwd=ROOT, env=inherited | settings
        )
        try:
            assert process.wait() == 0
        finally:
            with contextlib.suppress(psutil.NoSuchProcess):
                for member in [*process.children(recursive=True), process]:
                    member.kill()
