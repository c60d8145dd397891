"""Routes that report on a running server, and that control and tune it."""
