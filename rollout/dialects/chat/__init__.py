"""The three dialects of chat, which a server and an episode's address both speak.

Each translates its body to the fields of chat completions, and writes its reply from `Delta`s.
"""
