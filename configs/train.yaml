# SmolLM2 learns to complete small sums and differences, on a CPU:
# rollout train --config configs/train.yaml --output out
format_version: 1
model_path: HuggingFaceTB/SmolLM2-135M-Instruct
input: examples/arithmetic.py:train
eval_input: examples/arithmetic.py:held_out
reward: numeric
stop: ["\n"]
max_new_tokens: 4

steps: 30
groups: 8
learning_rate: 0.000004
warmup_steps: 0
