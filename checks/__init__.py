"""Checks that need more than the test suite has: a GPU, a compiler for one, or another client."""
