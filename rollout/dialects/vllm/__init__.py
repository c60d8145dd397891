"""vLLM's fields on OpenAI's routes, and its route from token ids to token ids."""
