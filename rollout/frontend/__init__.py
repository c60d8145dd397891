"""Between callers and the engine's process: tokenising, live requests, updates. No torch."""
