# SmolLM2 learns to complete small sums and differences, on a CPU, with one rank.
format_version: 1
model: HuggingFaceTB/SmolLM2-135M-Instruct
task: arithmetic
held_out: 256

steps: 30
groups: 8
n: 8
max_new_tokens: 4
max_staleness: 1

learning_rate: 0.000004
micro_batch: 64
zero_stage: 0
save_every: 30
