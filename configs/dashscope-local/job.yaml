# A job file in DashScope's own format. To run it here:
#   rollout dashscope run configs/dashscope-local/job.yaml --base-url http://127.0.0.1:8000/v1
name: sums
model: {name: qwen3.5-9b}
functions:
  - type: rollout
    name: solver
    timeout: 600
    fcmodel: {classpath: functions.Solver}
    runtime: {cpu: 2, memory_size: 4096, concurrency: 30, env: {HINT: Think step by step.}}
  - type: reward
    name: marker
    weight: 1.0
    timeout: 120
    fcmodel: {classpath: "functions.py:Marker"}
  - type: group_reward
    name: brevity
    weight: 0.5
    fcmodel: {classpath: functions.Brevity}
datasets:
  - {type: training, data_source_type: file_id, file_name: data/train.jsonl}
  - {type: validation, data_source_type: file_id, file_name: data/validation.jsonl}
training:
  type: reinforcement
  hyper_parameters: {n_rollouts: 2, batch_size: 2, learning_rate: 2e-6}
  resources: {charge_type: mtu_postpaid, mtu_spec_code: MTU4, mtu_capacity: 24}
