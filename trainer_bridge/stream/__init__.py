"""`RolloutStream`: batches for a training loop, generated while it trains."""
