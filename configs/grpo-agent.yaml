# SmolLM2 learns to use the calculator of examples/agent.py.
format_version: 1
model: HuggingFaceTB/SmolLM2-135M-Instruct
task: agent
held_out: 96

steps: 16
groups: 6
n: 6
max_new_tokens: 48
max_staleness: 0

learning_rate: 0.00002
micro_batch: 36
zero_stage: 0
