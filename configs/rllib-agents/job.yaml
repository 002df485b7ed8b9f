# Two agents learn from a policy server. First start trainer.py, where Ray 2.38 is installed.
# Needs: pip install '.[rllib]'
tasks:
  rows: [{id: cues}]
rollouts_per_task: 200
concurrency: 8
pass_threshold: 6
environment: {type: python, target: "cues.py:Cues"}
policy:
  type: rllib
  url: http://127.0.0.1:9900
  agents: [hare, tortoise]
  observation_space: {type: discrete, n: 2}
  action_space: {type: discrete, n: 2}
