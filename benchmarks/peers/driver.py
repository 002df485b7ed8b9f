"""What the peers' drivers share. They run in the peers' own environments, and import nothing of ours."""

import json
import socket
import sys
import urllib.request
from pathlib import Path
from typing import Any


def read_job() -> dict[str, Any]:
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        sys.exit("A peer runs only in a network namespace with only loopback: use `python -m benchmarks`.")
    job: dict[str, Any] = json.loads(Path(sys.argv[1]).read_text())
    return job


def read_tasks(path: str) -> list[dict[str, Any]]:
    return [{"follow_ups": [], **json.loads(line)} for line in Path(path).read_text().splitlines()]


def grade(reply: str | None, answer: str) -> float:
    return float((reply or "").rpartition(" ")[2] == answer)


def stop_the_clock(job: dict[str, Any]) -> None:
    """Reading the results back, and stopping servers, are not held against the peer."""
    urllib.request.urlopen(f"{job['url']}/done").close()


def hand_in(job: dict[str, Any], rewards: list[tuple[str, float | None]]) -> None:
    Path(job["out"]).with_name("rewards.json").write_text(json.dumps(rewards))
