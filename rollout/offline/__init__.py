"""`rollout run`: from a file of prompts to a file of samples."""
