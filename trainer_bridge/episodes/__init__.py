"""Episodes of several turns. A `Conversation` and an agent's address both write one `Trace`."""
