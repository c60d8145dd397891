"""The batching engine: a scheduler in plain Python, and a runner that owns the tensors."""
