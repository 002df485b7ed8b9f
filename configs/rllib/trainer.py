"""PPO behind an RLlink server.

pip install 'ray[rllib]' torch msgpack-numpy
python trainer.py [PORT]
"""

import sys

import numpy as np
from gymnasium import spaces
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.env.external.env_runner_server_for_external_inference import (
    EnvRunnerServerForExternalInference,
)


def configure(port):
    return (
        PPOConfig()
        .environment(
            observation_space=spaces.Box(-np.inf, np.inf, (4,)),
            action_space=spaces.Discrete(2),
            env_config={"port": port},
        )
        .env_runners(env_runner_cls=EnvRunnerServerForExternalInference, num_env_runners=0)
        .training(train_batch_size_per_learner=1000, minibatch_size=250, num_epochs=6, lr=0.003)
        .rl_module(model_config={"fcnet_hiddens": [32, 32], "vf_share_layers": False})
    )


if __name__ == "__main__":
    algorithm = configure(int(sys.argv[1]) if len(sys.argv) > 1 else 5555).build_algo()
    print("ready", flush=True)
    while True:
        print("mean return", algorithm.train()["env_runners"]["episode_return_mean"], flush=True)
