"""PPO behind a policy server.

pip install 'ray[rllib]==2.38.0' torch 'numpy<2' 'pyarrow<18' 'setuptools<80'
python trainer.py [PORT]
"""

import sys

from gymnasium import spaces
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.env.policy_server_input import PolicyServerInput


def configure(port):
    return (
        PPOConfig()
        .environment(observation_space=spaces.Discrete(2), action_space=spaces.Discrete(2))
        .offline_data(input_=lambda context: PolicyServerInput(context, "127.0.0.1", port))
        # With complete_episodes, nothing is learnt from an episode that broke off.
        .env_runners(num_env_runners=0, enable_connectors=False, batch_mode="complete_episodes")
        .env_runners(rollout_fragment_length=20)
        .training(train_batch_size=100, minibatch_size=50, num_epochs=6, lr=0.01, gamma=0.5)
        .training(model={"fcnet_hiddens": [16]})
    )


if __name__ == "__main__":
    config = configure(int(sys.argv[1]) if len(sys.argv) > 1 else 9900)
    algorithm = config.multi_agent(policies={"shared"}, policy_mapping_fn=lambda *_, **__: "shared").build()
    print("ready", flush=True)
    while True:
        print("mean return", algorithm.train()["env_runners"]["episode_reward_mean"], flush=True)
