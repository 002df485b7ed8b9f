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
        self.events: queue.SimpleQueue[tuple[str, float]] = queue.SimpleQueue()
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
            self.events.put((line.strip(), time.monotonic()))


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
        spent.append(resources)
        server.events.put(("exit", time.monotonic()))

    waiter = threading.Thread(target=wait, daemon=True)
    waiter.start()
    try:
        usage = _watch(tree, server, began, kill_at)
    except Failed as error:
        raise Failed(f"{error}. {_tail(log)}") from None
    finally:
        tree.kill()
        waiter.join()
    if process.returncode != (-signal.SIGKILL if kill_at else 0):
        raise Failed(f"it exited with {process.returncode}. {_tail(log)}")
    if "first-call" not in usage.moments:
        raise Failed(f"it made no model call. {_tail(log)}")
    (resources,) = spent
    usage.moments["exit"] = Moment(usage.moments["exit"].seconds, resources.ru_utime + resources.ru_stime)
    # The kernel's peak also sees what falls between samples, but it starts from that of the parent: ours.
    if (
        "done" not in usage.moments
        and resources.ru_maxrss > resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    ):
        usage.peak_bytes = max(usage.peak_bytes, resources.ru_maxrss * _MAXRSS_UNIT)
    return usage


def _watch(tree: Tree, server: StandIn, began: float, kill_at: str | None) -> Usage:
    usage = Usage({}, 0)
    pause_s, calls, next_look = _SAMPLE_S, 0, began + _SILENCE_S
    while "exit" not in usage.moments:
        counted = "done" not in usage.moments
        with contextlib.suppress(queue.Empty):
            event, at = server.events.get(timeout=pause_s)
            usage.moments[event] = Moment(at - began, tree.cpu_s())
            if event == kill_at:
                tree.kill()
        if counted:
            before_s = time.thread_time()
            usage.peak_bytes = max(usage.peak_bytes, tree.memory_bytes())
            # A large tree is dear to sample, and a contender that uses every core would pay for it.
            pause_s = max(_SAMPLE_S, (time.thread_time() - before_s) / _SAMPLING_SHARE)
        if time.monotonic() > next_look:
            if calls == (calls := server.tally().calls):
                raise Failed(f"it neither called the model nor exited for {_SILENCE_S} s")
            next_look += _SILENCE_S
    return usage


def _tail(log: Path) -> str:
    return "Its output ends:\n" + log.read_text(errors="replace")[-3000:].rstrip()
