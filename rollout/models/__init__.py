"""What a model computes: its spec, its blocks, and a file for each family."""
