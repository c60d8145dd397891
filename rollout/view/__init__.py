"""`rollout view`: a page for runs and their samples. It only reads, and needs no torch."""
