# verifiers' own `scratchpad` environment, sized for a CPU: the agent passes a word through a tool.
model_path: HuggingFaceTB/SmolLM2-135M-Instruct
env: scratchpad
env_options:
  agent:
    harness: {id: "null"}  # a plain chat loop with the task's tools. It runs no code of the model's,
    runtime: {type: subprocess}  # and so needs no container.
chat_template: examples/agent.jinja
tool_call_parser: hermes
groups: 2
n: 4
max_new_tokens: 32
learning_rate: 1.0e-5
steps: 20
