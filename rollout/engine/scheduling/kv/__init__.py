"""Which pages hold whose KV, and what of it later sequences can reuse."""
