"""Which waiting sequence starts next, and whether the pool has room for it."""
