"""One path for weights, at start-up and in updates: stage, check, switch."""
