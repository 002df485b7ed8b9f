# One config for all three function types. Each request brings its own task and model.
#   rollout-worker dashscope configs/dashscope-worker/job.yaml --type rollout --port 8001
graders:
  - {type: numeric}
  - {type: python, target: "rewards.py:shortest", group: true, weight: 0.5}
