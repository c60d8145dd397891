# rollout serve --config configs/serve.yaml
format_version: 1
model_path: HuggingFaceTB/SmolLM2-135M-Instruct
port: 30000
context_length: 4096
max_running_requests: 128
