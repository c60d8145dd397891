"""What the chat dialects share, on a server and at an episode's address.

Each dialect translates its body to a `ChatCall`, and writes its reply from `Delta`s.
"""
