format_version: 1
model:
  model_type: llama
  vocab_size: 8
  hidden_size: 16
  intermediate_size: 16
  num_hidden_layers: 1
  num_attention_heads: 2
  max_position_embeddings: 64
  initializer_range: 0.05
task: successor
held_out: 4

steps: 4
groups: 2
n: 4
max_new_tokens: 3
max_staleness: 0

learning_rate: 0.001
micro_batch: 8
zero_stage: 0
save_every: 2
server_flags: [--threads, "1"]
