"""Runs one server, and removes it with everything it started once its owner asks or dies.

Usage: `python -P keeper.py OWNER_PID`, in a session of its own. The first line of standard input is a JSON
object: `command`, `folder`, `env` and `clean_up`. The end of that input means stop, as does SIGTERM.
The exit status is the server's, as a shell would give it.
"""

import contextlib
import ctypes
import json
import os
import select
import signal
import subprocess
import sys
import time

import psutil

GRACE_S = 3.0
CLEAN_UP_TIMEOUT_S = 60.0
# A process that survives SIGKILL for this long is stuck in the kernel, or is not ours to kill.
_KILL_WAIT_S = 10.0
_POLL_S = 0.05
_PR_SET_CHILD_SUBREAPER = 36


def main() -> int:
    owner = int(sys.argv[1])
    signals: list[int] = []
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, lambda number, _: signals.append(number))
    if not (line := sys.stdin.buffer.readline()).endswith(b"\n"):
        return 0
    orders = json.loads(line)
    if sys.platform == "linux":
        # Orphans become our children, so even one that makes itself a daemon can be found.
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    try:
        server = subprocess.Popen(
            orders["command"], cwd=orders["folder"], env=os.environ | orders["env"], stdin=subprocess.DEVNULL
        )
    except (OSError, ValueError) as error:
        print(f"cannot run {orders['command'][0]}: {error}", flush=True)
        return 127
    statuses: dict[int, int] = {}
    try:
        # The owner's pid is watched too, since a forked child of the owner keeps our input open.
        while server.pid not in statuses and not signals and os.getppid() == owner:
            if select.select([sys.stdin], [], [], _POLL_S)[0]:
                break
            statuses = _reap()
    finally:
        _end_all()
        if orders["clean_up"]:
            with contextlib.suppress(OSError, subprocess.TimeoutExpired):
                subprocess.run(orders["clean_up"], capture_output=True, timeout=CLEAN_UP_TIMEOUT_S)
    status = statuses.get(server.pid, 0)
    return status if status >= 0 else 128 - status


def _reap() -> dict[int, int]:
    statuses = {}
    with contextlib.suppress(ChildProcessError):
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            statuses[ended[0]] = os.waitstatus_to_exitcode(ended[1])
    return statuses


def _end_all() -> None:
    began = time.monotonic()
    asked: set[psutil.Process] = set()
    while (left := _survivors()) and (waited := time.monotonic() - began) < GRACE_S + _KILL_WAIT_S:
        for process in left:
            with contextlib.suppress(psutil.Error):
                if waited >= GRACE_S:
                    process.kill()
                elif process not in asked:  # many servers take a second signal as "skip the clean-up"
                    process.terminate()
        asked |= left
        time.sleep(_POLL_S / 2)


def _survivors() -> set[psutil.Process]:
    _reap()
    me = psutil.Process()
    found = set(me.children(recursive=True))
    if sys.platform != "linux":  # orphans go to init there, but stay in our group
        for process in psutil.process_iter():
            with contextlib.suppress(OSError):
                if process != me and os.getpgid(process.pid) == me.pid:
                    found.add(process)
    return found


if __name__ == "__main__":
    sys.exit(main())
