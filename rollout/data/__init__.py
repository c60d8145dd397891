"""Prompts, samples and rewards, which `rollout run` and the trainer's side share."""
