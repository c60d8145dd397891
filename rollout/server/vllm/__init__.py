"""vLLM's routes for trainers, and those that prime-rl and SkyRL add to them."""
