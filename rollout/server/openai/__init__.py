"""OpenAI's completion routes, as translations onto `/generate`."""
