# A grader behind HTTP. Start it first, with: python configs/http-grader/server.py
tasks: tasks.jsonl
rollouts_per_task: 2
policy: {type: simulated}
graders:
  - type: http
    url: http://127.0.0.1:8002/grade
    requests_per_minute: 6000
    # token_env: GRADER_TOKEN
