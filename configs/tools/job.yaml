# A model answers questions about a shop by calling the functions in shop.py.
# The model server must support tool calls.
tasks:
  path: tasks.jsonl
  system: Use the tools to find the answer. End your last reply with the number.
policy: {type: openai, base_url: "http://127.0.0.1:8000/v1", model: my-model}
environment:
  type: tools
  tools: [shop.py:price, shop.py:stock]
  call_timeout_s: 10
graders: [{type: numeric}] # tools give no reward
rollouts_per_task: 4
max_turns: 6
