# Your own functions as graders. They block, so each runs in a pool of processes:
# one that hangs or crashes fails that rollout alone.
tasks: tasks.jsonl
rollouts_per_task: 4
policy: {type: simulated}
graders:
  - {type: python, target: "rewards.py:closeness", timeout_s: 10}
  # Sees all four rollouts of a task at once.
  - {type: python, target: "rewards.py:agreement", group: true, weight: 0.1}
