"""Episodes of several turns: by `Conversation.generate`, or by calls to an address."""
