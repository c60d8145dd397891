"""The HTTP client, for `rollout run --server` and the trainer's side."""
