"""Routes that change the weights and the adapters."""
