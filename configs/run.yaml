# rollout run --config configs/run.yaml --output samples.jsonl
format_version: 1
model_path: HuggingFaceTB/SmolLM2-135M-Instruct
input: examples/questions.jsonl
n: 4
max_new_tokens: 64
temperature: 0.7
reward: numeric
