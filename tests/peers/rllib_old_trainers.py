"""Policy servers on Ray 2.38: two that write down what they learn from, and then the example's.

python rllib_old_trainers.py EXAMPLE PORT PORT PORT
"""

import json
import runpy
import sys
import threading
from pathlib import Path

from gymnasium import spaces
from ray.rllib.algorithms.callbacks import DefaultCallbacks

EXAMPLE, *PORTS = sys.argv[1:]
configure = runpy.run_path(EXAMPLE)["configure"]


class Recorder(DefaultCallbacks):
    def on_postprocess_trajectory(self, *, agent_id, postprocessed_batch, **_):
        columns = ("obs", "new_obs", "actions", "rewards", "terminateds")
        seen = {"agent": agent_id, **{key: postprocessed_batch[key].tolist() for key in columns}}
        with Path("learnt.jsonl").open("a") as file:
            file.write(json.dumps(seen) + "\n")


def train(algorithm):
    while True:
        algorithm.train()


nested = spaces.Dict(
    cue=spaces.Box(0, 1, (1,), "int64"),
    extra=spaces.Tuple([spaces.Box(0, 0.1, (1, 2)), spaces.MultiBinary(2)]),
)
alone = configure(int(PORTS[1])).environment(observation_space=nested)
level = spaces.Box(0, 100, (1,))
mixed = spaces.Dict(gear=spaces.Discrete(3), pedals=spaces.Box(0, 5, (2,)))
several = configure(int(PORTS[2])).multi_agent(
    policies={"a": (None, level, spaces.Discrete(2), {}), "b": (None, level, mixed, {})},
    policy_mapping_fn=lambda agent, *_, **__: agent,
)
for config in (alone, several):
    threading.Thread(target=train, args=[config.callbacks(Recorder).build()], daemon=True).start()

sys.argv = [EXAMPLE, PORTS[0]]
runpy.run_path(EXAMPLE, run_name="__main__")
