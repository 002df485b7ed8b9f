# A model calls the tools of an OpenEnv tool (MCP) environment, which is recognised by its schema.
# Start the server first, where `openenv` is installed: python server.py 8001
tasks:
  path: tasks.jsonl
  system: Use the tools to find the answer. End your last reply with the number.
policy: {type: openai, base_url: "http://127.0.0.1:8000/v1", model: my-model}
environment: {type: openenv, url: "http://127.0.0.1:8001"}
graders: [{type: numeric}] # like most tool environments, this one gives no reward
rollouts_per_task: 4
max_turns: 6
