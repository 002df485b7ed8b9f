# Answers are compared as mathematics, so 144 matches 12^2. Needs: pip install '.[math]'
tasks: tasks.jsonl
rollouts_per_task: 2
policy: {type: simulated}
graders:
  - {type: math}
