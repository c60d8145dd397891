"""Start servers, and keep them running."""
