"""A trainer that is killed at any point, and starts again from its last checkpoint."""

import json
import random
import signal
import subprocess
import sys

from orchestrator import read_rollouts

TRAINER = """
import asyncio, json, os, random, sqlite3, sys
from orchestrator import Orchestrator

first, ticks = int(sys.argv[1]), int(sys.argv[2])
connect = sqlite3.connect

def tick(_):
    global ticks
    ticks -= 1
    if not ticks:
        os.kill(os.getpid(), 9)

def watched(*args, **kwargs):
    db = connect(*args, **kwargs)
    db.set_trace_callback(tick)
    return db

async def policy(messages):
    await asyncio.sleep(random.random() / 200)
    return repr(random.random())

async def value(trajectory):
    return float(trajectory.completion)

sqlite3.connect = watched
tasks = [{"id": n, "prompt": "?"} for n in range(100)]
job = {"rollouts_per_task": 2, "concurrency": 4, "training": {"max_staleness": 2}}
with Orchestrator(out="run", tasks=tasks, policy=policy, graders=value, **job) as engine:
    for step in range(first, 15):
        batch = engine.collect_sync(groups=2, policy_version=step)
        rollouts = [(r.id, r.reward, step - r.policy_version) for r in batch.rollouts]
        print(json.dumps([step, rollouts, batch.dropped]), flush=True)
"""


def test_every_step_keeps_its_batch_and_no_task_is_skipped_or_used_twice(tmp_path):
    rng, batches, kills = random.Random(0), {}, 0
    for ticks in [*(rng.randint(200, 450) for _ in range(4)), -1]:
        checkpoint = len(batches) // 2 * 2
        command = [sys.executable, "-c", TRAINER, str(checkpoint), str(ticks)]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode in (0, -signal.SIGKILL), done.stderr
        kills += done.returncode != 0
        for step, rollouts, dropped in map(json.loads, done.stdout.splitlines()):
            assert batches.setdefault(step, rollouts) == rollouts and not dropped
    used = [rollout for batch in batches.values() for rollout in batch]
    assert kills >= 2 and len({name for name, _, _ in used}) == len(used) == 60
    assert all(0 <= lag <= 2 for _, _, lag in used)
    assert len(list(read_rollouts(tmp_path / "run"))) <= 60 + 2 * 4
