"""Tiny checkpoints with the structure of published releases, checked against transformers."""
