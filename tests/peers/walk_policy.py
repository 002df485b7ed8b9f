"""Scripted players for walk_server.py. They write files into the folder that the job runs in."""

import itertools
import json
import time
from pathlib import Path

DETOUR = [
    "Let me think about it.",
    '{"direction": "right", "distance": 9}',
    '<think>{"direction": "right", "distance": 3}</think>```json\n{"direction": "left", "distance": 1}\n```',
    'I will rest: {"direction": "stay", "distance": 1}',
]
_calls = itertools.count()


def play(messages):
    """Two invalid actions, a step back and a rest; then straight to the goal."""
    with Path("prompts.jsonl").open("ab", buffering=0) as prompts:
        prompts.write(json.dumps(messages).encode() + b"\n")
    turn = sum(message["role"] == "assistant" for message in messages)
    if turn < len(DETOUR):
        return DETOUR[turn]
    view = json.loads(messages[-1]["content"])
    return json.dumps({"direction": "right", "distance": min(3, view["goal"] - view["position"])})


def play_with_pause(messages):
    """Holds episodes in the middle until the test lets them go on."""
    if next(_calls) >= 100:
        Path("paused").touch()
        while not Path("resume").exists():
            time.sleep(0.02)
    return play(messages)
