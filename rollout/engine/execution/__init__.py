"""Run a step's plan on the device: its batch, the model or a graph of it, and the sampler."""
