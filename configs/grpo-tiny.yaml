# A random model learns a toy task on two CPU ranks, in about a minute.
format_version: 1
model:
  model_type: llama
  vocab_size: 8
  hidden_size: 64
  intermediate_size: 128
  num_hidden_layers: 1
  num_attention_heads: 4
  max_position_embeddings: 64
  initializer_range: 0.05
task: successor
held_out: 128

steps: 80
groups: 16
n: 8
max_new_tokens: 3
temperature: 0.9
max_staleness: 2

learning_rate: 0.001
micro_batch: 32
updates_per_batch: 2
zero_stage: 3
zero_options:
  stage3_param_persistence_threshold: 0  # shard even these small parameters
  reduce_bucket_size: 100000
save_every: 20
server_flags: [--threads, "1"]
