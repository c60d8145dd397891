# SmolLM2 learns reasoning-gym's chain_sum, on a CPU:
# rollout train --config configs/gym.yaml --output out
format_version: 1
model_path: HuggingFaceTB/SmolLM2-135M-Instruct
input: examples/gym.py:train
eval_input: examples/gym.py:held_out
reward: examples/gym.py:reward
stop: ["\n"]
max_new_tokens: 5

steps: 20
groups: 8
learning_rate: 0.000004
warmup_steps: 0
