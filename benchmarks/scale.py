"""`rollout` alone, on the one-turn workload: long runs, a resume, a wide run, and `--help`."""

import resource
import statistics
import subprocess
import time
from pathlib import Path

from benchmarks.compare import folder_with_tasks, play
from benchmarks.contenders import ROLLOUT, Ours
from benchmarks.measure import measure, stand_in
from benchmarks.standin import Settings
from benchmarks.workloads import Failed, Workload, check_rewards

_KILLED_AT = 0.99
_SHELL_OPEN_FILES = 1024
_OURS = Ours()

Figures = dict[str, float]


def long_run(rollouts: int, scratch: Path) -> Figures:
    sample = play(_OURS, Workload("long", rollouts), scratch)
    return {
        "rollouts": rollouts,
        "seconds": sample.start_up_s + sample.seconds,
        "start_up_s": sample.start_up_s,
        "rollouts_per_s": rollouts / sample.seconds,
        "peak_mb": sample.peak_mb,
    }


def resume(rollouts: int, scratch: Path) -> Figures:
    """Kills a run with SIGKILL near its end, and runs the same command again."""
    workload, answered = Workload("resume", rollouts), int(rollouts * _KILLED_AT)
    with folder_with_tasks(workload, scratch) as folder:
        with stand_in(Settings(answer_only=answered)) as server:
            measure(_OURS.prepare(workload, server.url, folder), server, folder, kill_at="stalled")
        with stand_in(Settings()) as server:
            usage = measure(_OURS.prepare(workload, server.url, folder), server, folder)
            calls = server.tally().calls
        check_rewards(_OURS.stored(folder), rollouts)
    return {
        "rollouts": rollouts,
        "answered_before_kill": answered,
        "first_call_s": usage.first_call.seconds,
        "seconds": usage.end.seconds,
        "calls_repeated": calls - (rollouts - answered),
        "peak_mb": usage.peak_bytes / 1e6,
    }


def wide(rollouts: int, scratch: Path) -> Figures:
    """The model answers nothing until every rollout has called. The run starts with a shell's file limit."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= hard < rollouts + _SHELL_OPEN_FILES:
        raise Failed(f"it needs {rollouts + _SHELL_OPEN_FILES} open files, and `ulimit -Hn` allows {hard}")
    workload = Workload("wide", rollouts, concurrency=rollouts)
    with folder_with_tasks(workload, scratch) as folder, stand_in(Settings(gather=rollouts)) as server:
        launch = _OURS.prepare(workload, server.url, folder)
        limited = ["sh", "-c", f'ulimit -Sn {_SHELL_OPEN_FILES} && exec "$@"', "sh", *launch.command]
        usage = measure(launch._replace(command=limited), server, folder)
        in_flight = server.tally().gathered
        check_rewards(_OURS.stored(folder), rollouts)
    if in_flight < rollouts:
        raise Failed(f"only {in_flight} of {rollouts} rollouts were in flight at once")
    return {
        "in_flight": in_flight,
        "all_in_flight_s": usage.moments["gathered"].seconds,
        "seconds": usage.end.seconds,
        "peak_mb": usage.peak_bytes / 1e6,
    }


def help_time(repeats: int) -> Figures:
    times = []
    for _ in range(repeats):
        began = time.monotonic()
        if status := subprocess.run([ROLLOUT, "--help"], stdout=subprocess.DEVNULL).returncode:
            raise Failed(f"it exited with {status}")
        times.append(time.monotonic() - began)
    return {"repeats": repeats, "seconds": statistics.median(times)}
