"""`rollout train`: from a file of prompts to a trained model. docs/guides/train.md describes it."""
