"""RLlink servers on current Ray: one that writes down what it is sent, one with a lambda, and the example's.

It also writes what RLlib's own modules compute, for each kind of default network.

python rllib_current_trainers.py EXAMPLE PORT PORT PORT
"""

import json
import pickle
import runpy
import sys
import threading
from pathlib import Path

import numpy as np
import ray
import torch
from gymnasium import spaces
from ray.rllib.core.rl_module.default_model_config import DefaultModelConfig
from ray.rllib.core.rl_module.rl_module import RLModuleSpec
from ray.rllib.env.external.env_runner_server_for_external_inference import (
    EnvRunnerServerForExternalInference,
)
from ray.rllib.utils.spaces.space_utils import unsquash_action

EXAMPLE, *PORTS = sys.argv[1:]
configure = runpy.run_path(EXAMPLE)["configure"]
DIAL = spaces.Box(0, 10, (1,))
NETWORKS = {
    "default": (spaces.Discrete(3), {}),
    "shared": (spaces.MultiDiscrete([2, 3]), {"vf_share_layers": True, "fcnet_activation": "elu"}),
    "normed": (
        DIAL,
        {"fcnet_use_layernorm": True, "fcnet_activation": "swish", "head_fcnet_hiddens": [5, 4]},
    ),
    "clipped": (spaces.Box(-1, 1, (2,)), {"log_std_clip_param": 0.01, "fcnet_activation": "relu"}),
    "free": (DIAL, {"free_log_std": True, "fcnet_activation": "linear"}),
}


def describe_networks():
    found = {}
    for name, (actions, model) in NETWORKS.items():
        config = configure(0).environment(action_space=actions)
        config._model_config = {}
        if name == "shared":
            config.rl_module(rl_module_spec=RLModuleSpec(model_config=model))
        else:
            config.rl_module(model_config=DefaultModelConfig(**model) if name == "clipped" else model)
        spec = config.get_rl_module_spec(inference_only=True)
        module = spec.build()
        with torch.no_grad():
            for parameter in module.parameters():
                parameter.add_(0.1 * torch.randn_like(parameter))
        observations = torch.randn(5, 4)
        found[name] = {
            "config": pickle.dumps(config).hex(),
            "gaussian": isinstance(actions, spaces.Box),
            "weights": {key: value.tolist() for key, value in module.get_state().items()},
            "observations": observations.tolist(),
            "outputs": module.forward_exploration({"obs": observations})["action_dist_inputs"].tolist(),
        }
    Path("networks.json").write_text(json.dumps(found))


class Recorder(EnvRunnerServerForExternalInference):
    def sample(self, **keywords):
        episodes = super().sample(**keywords)
        with Path("learnt.jsonl").open("a") as file:
            file.writelines(json.dumps(self.describe(episode)) + "\n" for episode in episodes)
        return episodes

    def describe(self, episode):
        actions = episode.get_actions()
        inputs = torch.tensor(episode.get_extra_model_outputs("action_dist_inputs"))
        drawn = self.module.get_exploration_action_dist_cls().from_logits(inputs)
        return {
            "obs": episode.get_observations().tolist(),
            "taken": [unsquash_action(action, DIAL).tolist() for action in actions],
            "rewards": episode.get_rewards().tolist(),
            "logp": episode.get_extra_model_outputs("action_logp").tolist(),
            "true_logp": drawn.logp(torch.tensor(actions)).tolist(),
            "terminated": episode.is_terminated,
            "truncated": episode.is_truncated,
        }


def train(algorithm):
    while True:
        algorithm.train()


torch.manual_seed(0)
describe_networks()
ray.init(num_cpus=0, include_dashboard=False, object_store_memory=80 * 2**20)
dial = (
    configure(int(PORTS[1]))
    .environment(observation_space=spaces.Box(-np.inf, np.inf, (2,)), action_space=DIAL)
    .env_runners(env_runner_cls=Recorder)
    .training(train_batch_size_per_learner=200, minibatch_size=100, gamma=0.5, lr=0.01)
)
threading.Thread(target=train, args=[dial.build_algo()], daemon=True).start()
unpicklable = configure(int(PORTS[2])).callbacks(on_train_result=lambda **_: None)
listening = EnvRunnerServerForExternalInference(config=unpicklable)  # its sockets last as long as it does

sys.argv = [EXAMPLE, PORTS[0]]
# Not with runpy, which would replace the module in which pickle looks for `Recorder`.
exec(Path(EXAMPLE).read_text(), {"__name__": "__main__"})
