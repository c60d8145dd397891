# SmolLM2 learns to use the calculator of examples/agent.py.
format_version: 1
model_path: HuggingFaceTB/SmolLM2-135M-Instruct
chat_template: examples/agent.jinja
input: examples/agent.py:train
eval_input: examples/agent.py:held_out
agent: examples/agent.py:scored

steps: 16
groups: 6
n: 6
max_new_tokens: 48
learning_rate: 0.00002
warmup_steps: 0
