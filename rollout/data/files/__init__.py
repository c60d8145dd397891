"""Prompt files, as people and tools save them."""
