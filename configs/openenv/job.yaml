# A model plays an OpenEnv server that you have started. The server's schema says how to write an action,
# and the reward is the sum of the steps' rewards.
tasks: {path: tasks.jsonl} # a row needs no prompt; its `reset` is the reset data
policy: {type: openai, base_url: "http://127.0.0.1:8000/v1", model: my-model}
environment: {type: openenv, url: "http://127.0.0.1:8001"}
rollouts_per_task: 4
max_turns: 20
