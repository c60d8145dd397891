# Qwen2.5 on GSM8K-style files. This config has not been run: its values are a starting point.
# GPUs 0 and 1 train (--nproc-per-node 2) and GPU 2 serves, since NCCL needs a GPU for each rank.
format_version: 1
model: Qwen/Qwen2.5-1.5B-Instruct
dtype: bfloat16
task: files
train_file: data/train.jsonl
held_out_file: data/test.jsonl
held_out: 1319

steps: 300
groups: 64
n: 8
max_new_tokens: 512
max_staleness: 2

learning_rate: 0.000001
micro_batch: 8
updates_per_batch: 2
zero_stage: 3
save_every: 50
server_flags: [--base-gpu-id, "2", --context-length, "2048"]
