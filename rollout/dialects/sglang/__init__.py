"""SGLang's `/generate`, and the form of it that Vertex AI calls."""
