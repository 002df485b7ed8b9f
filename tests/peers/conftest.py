"""Runs real counterparts, which `.ci/peers` installs, and drives the `rollout` command against them."""

import json
import os
import socket
import subprocess
import sys
import time
import urllib.request
from pathlib import Path

import pytest

HERE = Path(__file__).parent
PEERS = HERE.parents[1] / ".peers"
ROLLOUT = Path(sys.executable).with_name("rollout")
QUIET = {
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_OFFLINE": "1",
    "GRADIO_ANALYTICS_ENABLED": "False",
    "FASTMCP_CHECK_FOR_UPDATES": "off",
}


def installed(name, path):
    found = PEERS / name / path
    if not found.exists():
        pytest.fail(f"{found} is missing. Run: .ci/peers {name}")
    return found


class Process:
    def __init__(self, command, log):
        self.command, self.log = command, log
        self.process = None

    def start(self):
        with self.log.open("ab") as log:
            self.process = subprocess.Popen(
                [str(part) for part in self.command],
                cwd=self.log.parent,
                env=os.environ | QUIET,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )

    def wait_until(self, condition):
        while not condition():
            assert self.process.poll() is None, self.log.read_text()
            time.sleep(0.05)

    def kill(self):
        if self.process is not None:
            self.process.kill()
            self.process.wait()


class Server(Process):
    """`command(port)` must serve /health on 127.0.0.1."""

    def __init__(self, command, log):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        super().__init__(command(port), log)
        self.url = f"http://127.0.0.1:{port}"

    def start(self):
        super().start()
        self.wait_until(self.healthy)

    def healthy(self):
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        try:
            direct.open(f"{self.url}/health", timeout=5).close()
        except OSError:
            return False
        return True


class Job(Process):
    def __init__(self, folder):
        super().__init__([ROLLOUT, "run", "job.yaml", "--out", "run"], folder / "rollout.log")
        self.folder = folder

    def begin(self, tasks, **config):
        (self.folder / "tasks.jsonl").write_text("".join(json.dumps(task) + "\n" for task in tasks))
        (self.folder / "job.yaml").write_text(json.dumps({"tasks": {"path": "tasks.jsonl"}, **config}))
        self.start()

    def finish(self, status=0):
        """The exported rows."""
        assert self.process.wait() == status, self.log.read_text()
        export = subprocess.run([ROLLOUT, "export", "run"], cwd=self.folder, capture_output=True)
        assert export.returncode == 0, export.stderr
        return [json.loads(line) for line in export.stdout.splitlines()]

    def run(self, tasks, status=0, **config):
        self.begin(tasks, **config)
        return self.finish(status)


@pytest.fixture
def job(tmp_path):
    job = Job(tmp_path)
    yield job
    job.kill()


@pytest.fixture(scope="module")
def serve(tmp_path_factory):
    """Starts a server that lasts for the module. `command` takes a port and a way to find installed files."""
    servers = []

    def start(command):
        server = Server(lambda port: command(port, installed), tmp_path_factory.mktemp("peer") / "server.log")
        servers.append(server)
        server.start()
        return server

    yield start
    for server in servers:
        server.kill()


@pytest.fixture(scope="module")
def walk(serve):
    """The real OpenEnv server, with three slots. OPENENV_PYTHON names another install of it to try."""

    def command(port, installed):
        python = os.environ.get("OPENENV_PYTHON") or installed("openenv", "venv/bin/python")
        return [python, HERE / "walk_server.py", port, 3]

    return serve(command)
