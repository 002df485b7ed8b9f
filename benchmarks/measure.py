"""Runs one command against a fresh stand-in, and measures its whole process tree from outside."""

import contextlib
import http.client
import os
import queue
import resource
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import msgspec
import psutil

from benchmarks.standin import Settings, Tally
from benchmarks.workloads import Failed

ROOT = Path(__file__).resolve().parent.parent
_SAMPLE_S = 0.25
_SAMPLING_SHARE = 0.02
_SILENCE_S = 300
_MAXRSS_UNIT = 1 if sys.platform == "darwin" else 1024


class Launch(NamedTuple):
    command: list[str]
    env: dict[str, str]


class Moment(NamedTuple):
    """Since the launch."""

    seconds: float
    cpu_s: float


@dataclass
class Usage:
    moments: dict[str, Moment]
    """By event: the stand-in's, and "exit"."""
    peak_bytes: int

    @property
    def first_call(self) -> Moment:
        return self.moments["first-call"]

    @property
    def end(self) -> Moment:
        """A peer says when it is done, so that stopping its servers is not counted."""
        return self.moments.get("done") or self.moments["exit"]


class StandIn:
    def __init__(self, process: subprocess.Popen[str]) -> None:
        assert process.stdout is not None
        self._lines = process.stdout
        if not (port := self._lines.readline()):
            raise Failed("the stand-in did not start")
        self._port = int(port)
        self.url = f"http://127.0.0.1:{self._port}"
        self.events: queue.SimpleQueue[str] = queue.SimpleQueue()
        self.listener = threading.Thread(target=self._listen, daemon=True)
        self.listener.start()

    def tally(self) -> Tally:
        with contextlib.closing(
            http.client.HTTPConnection("127.0.0.1", self._port, timeout=60)
        ) as connection:
            connection.request("GET", "/tally")
            return msgspec.json.decode(connection.getresponse().read(), type=Tally)

    def _listen(self) -> None:
        for line in self._lines:
            self.events.put(line.strip())


@contextlib.contextmanager
def stand_in(settings: Settings) -> Iterator[StandIn]:
    command = [sys.executable, "-m", "benchmarks.standin", msgspec.json.encode(settings).decode()]
    with subprocess.Popen(
        command, cwd=ROOT, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, start_new_session=True
    ) as process:
        try:
            yield (server := StandIn(process))
        finally:
            process.kill()
        server.listener.join()


class Tree:
    """A process and every descendant seen so far, also those that have since lost their parent."""

    def __init__(self, pid: int) -> None:
        self._root = psutil.Process(pid)
        self._members = {self._root}

    def cpu_s(self) -> float:
        total = 0.0
        for member in self._living():
            with contextlib.suppress(psutil.Error):
                total += sum(member.cpu_times()[:4])  # its own, and that of the children it has reaped
        return total

    def memory_bytes(self) -> int:
        members, total = self._living(), 0
        # Resident sizes would count the pages that processes share once for each.
        proportional = len(members) > 1 and sys.platform == "linux"
        for member in members:
            with contextlib.suppress(psutil.Error):
                total += member.memory_full_info().pss if proportional else member.memory_info().rss
        return total

    def kill(self) -> None:
        for member in self._living():
            with contextlib.suppress(psutil.Error):
                member.kill()

    def _living(self) -> set[psutil.Process]:
        with contextlib.suppress(psutil.Error):
            self._members.update(self._root.children(recursive=True))
        self._members = {member for member in self._members if member.is_running()}
        return self._members


def measure(launch: Launch, server: StandIn, folder: Path, *, kill_at: str | None = None) -> Usage:
    """Runs to the end, or until the event `kill_at`. Nothing that the command started is left running."""
    log = folder / "log"
    with log.open("w") as output:
        began = time.monotonic()
        process = subprocess.Popen(
            launch.command,
            env=launch.env,
            cwd=folder,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
    tree, spent = Tree(process.pid), []

    def wait() -> None:
        _, status, resources = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(status)
        spent.append((time.monotonic(), resources))
        server.events.put("exit")

    waiter = threading.Thread(target=wait, daemon=True)
    waiter.start()
    try:
        cpu_s, peak_bytes = _watch(tree, server, kill_at)
    except Failed as error:
        raise Failed(f"{error}. {_tail(log)}") from None
    finally:
        tree.kill()
        waiter.join()
    if process.returncode != (-signal.SIGKILL if kill_at else 0):
        raise Failed(f"it exited with {process.returncode}. {_tail(log)}")
    ((exited, resources),) = spent
    events = server.tally().events | {"exit": exited}
    if "first-call" not in events:
        raise Failed(f"it made no model call. {_tail(log)}")
    # The kernel's peak also sees what falls between samples, but it starts from that of the parent: ours.
    if "done" not in events and resources.ru_maxrss > resource.getrusage(resource.RUSAGE_SELF).ru_maxrss:
        peak_bytes = max(peak_bytes, resources.ru_maxrss * _MAXRSS_UNIT)
    # It has no reading for an event that we heard of only once it had exited.
    total_s = resources.ru_utime + resources.ru_stime
    moments = {event: Moment(at - began, cpu_s.get(event) or total_s) for event, at in events.items()}
    return Usage(moments, peak_bytes)


def _watch(tree: Tree, server: StandIn, kill_at: str | None) -> tuple[dict[str, float], int]:
    """Until it exits. Gives the CPU time used up to each event, and the most memory seen."""
    cpu_s: dict[str, float] = {}
    peak_bytes, pause_s, calls, next_look = 0, _SAMPLE_S, 0, time.monotonic() + _SILENCE_S
    while True:
        counted = "done" not in cpu_s
        with contextlib.suppress(queue.Empty):
            if (event := server.events.get(timeout=pause_s)) == "exit":
                return cpu_s, peak_bytes
            cpu_s[event] = tree.cpu_s()
            if event == kill_at:
                tree.kill()
        if counted:
            before_s = time.thread_time()
            peak_bytes = max(peak_bytes, tree.memory_bytes())
            # A large tree is dear to sample, and a contender that uses every core would pay for it.
            pause_s = max(_SAMPLE_S, (time.thread_time() - before_s) / _SAMPLING_SHARE)
        if time.monotonic() > next_look:
            earlier, calls = calls, server.tally().calls
            if calls == earlier:
                raise Failed(f"it neither called the model nor exited for {_SILENCE_S} s")
            next_look += _SILENCE_S


def _tail(log: Path) -> str:
    return "Its output ends:\n" + log.read_text(errors="replace")[-3000:].rstrip()
