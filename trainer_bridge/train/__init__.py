"""`rollout train`: from a file of prompts to a trained model. docs/train.md describes it."""
